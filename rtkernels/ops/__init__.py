"""The operations, in families that mirror cuda_src/. rtkernels.dispatch runs any of them anywhere."""
