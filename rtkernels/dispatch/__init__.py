"""How any operation runs: its declaration, plans, host arrays, workspaces and the registry. It knows no operation."""
