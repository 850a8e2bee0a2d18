import os
import signal
import sys

import pytest

from rtkernels.debug.nvidia.sanitize import TOOLS, read_report
from tests.debug.commands import BUGS, RECORDINGS, as_json, bug, line_of, needs, stand_in, start
from tests.debug.workload import PARTS
from tests.ops.layers.workload import MATMUL_LAUNCHES
from tests.support import python

WORKLOAD = [sys.executable, "-m", "tests.debug.workload"]


def recording(name):
    return [(RECORDINGS / f"{name}.{kind}").read_text() for kind in ("xml", "log")]


def places(finding):
    return [(each.access, [(frame.file, frame.line) for frame in each.stack]) for each in finding.accesses]


def interrupted_server(tool, first):
    code = f"import time\n{first}\ntry: print('serving', flush=True), time.sleep(60)\nexcept KeyboardInterrupt: exit(7)"
    with start("sanitize", "--tool", tool, "--", sys.executable, "-c", code) as process:
        assert "serving\n" in iter(process.stdout.readline, "")
        process.send_signal(signal.SIGINT)
        return process.stdout.read()


# Recorded output


def test_duplicates_merge_and_the_errors_that_follow_a_fault_are_dropped():
    (finding,) = read_report(*recording("misaligned_load"), 1).findings
    assert (finding.kernel, finding.count, finding.block) == ("sum_heads", 16, (0, 0, 0))
    assert "read of size 16 bytes is misaligned" in finding.problem
    assert places(finding) == [("", [("/src/examples/bugs/misaligned_load.cuh", 7)])]
    assert finding.accesses[0].thread == (1, 0, 0)


@pytest.mark.parametrize(("name", "count", "cut_short"), [("race_hazards", 6, True), ("race_analysis", 512, False)])
def test_a_race_has_both_sides(name, count, cut_short):
    report = read_report(*recording(name), 0)
    (finding,) = report.findings
    file = "/src/examples/bugs/shared_race.cuh"
    assert sorted(places(finding)) == [("read", [(file, 8)]), ("write", [(file, 4)])]
    assert (finding.kernel, finding.count, bool(report.notes)) == ("reverse", count, cut_short)


def test_an_inlined_read_names_its_kernel_and_a_copy_names_none():
    in_kernel, on_host = read_report(*recording("unset_memory"), 0).findings
    assert in_kernel.kernel == "un" and places(in_kernel) == [("", [("/src/demo.cuh", 14), ("/src/demo.cuh", 15)])]
    assert (on_host.kernel, on_host.accesses) == (None, ()) and "uninitialized" in on_host.problem


def test_a_trap():
    (finding,) = read_report(*recording("trap"), 1).findings
    assert (finding.problem, finding.accesses[0].thread) == ("Trace/breakpoint trap", (3, 0, 0))


def test_an_unfinished_file_gives_its_whole_records():
    xml, log = recording("misaligned_load")
    report = read_report(xml[: xml.index("<size>", xml.index("</record>"))], log[:200], -9)
    assert [finding.count for finding in report.findings] == [1] and "cut short" in report.notes[0]


def test_only_a_finished_check_is_clean():
    xml, log = recording("clean")
    assert read_report(xml, log, 0).findings == []
    refused = log.replace("\n", "\n========= Error: Device not supported\n", 1)
    for unfinished in [("", log), (xml, ""), (xml, refused), (xml, recording("trap")[1])]:
        with pytest.raises(OSError, match="couldn't check"):
            read_report(*unfinished, 0)
    with pytest.raises(OSError, match="never used CUDA"):
        read_report("", (RECORDINGS / "no_cuda.log").read_text(), 255)


# The command, with a sanitizer that plays a recording


@pytest.fixture
def no_wheel(tmp_path, monkeypatch):
    """An empty installation comes before the real one, so the sanitizer is looked for on PATH."""
    (tmp_path / "nvidia_cuda_sanitizer_api-0.dist-info").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def player(folder, name, then):
    code = f"""
options = dict(word.partition("=")[::2] for word in sys.argv)
shutil.copy({str(RECORDINGS / name)!r} + ".xml", options["--save"])
shutil.copy({str(RECORDINGS / name)!r} + ".log", options["--log-file"])
print(*sys.argv[1:], flush=True)
{then}"""
    return stand_in(folder, "compute-sanitizer", code)


@pytest.mark.parametrize(("name", "own", "status"), [("clean", 0, 0), ("clean", 3, 1), ("race_hazards", 0, 1)])
def test_exit_status(tmp_path, no_wheel, name, own, status):
    got, report = as_json("sanitize", "--", "true", PATH=player(tmp_path, name, f"sys.exit({own})"))
    assert (got, report["status"], len(report["findings"])) == (status, own, name != "clean")


def test_the_text_report_and_the_sanitizers_arguments(tmp_path, no_wheel):
    words = ["--tool", "racecheck", "--option=--print-limit=5", "--", "true", "--json", "--", "x"]
    output = python("-m", "rtkernels", "sanitize", *words, PATH=player(tmp_path, "race_hazards", "")).stdout
    assert "--tool=racecheck" in output and "--print-limit=5 true --json -- x\n" in output
    assert output.count("--print-limit") == 1
    assert "reverse: Race on shared memory (6 times)" in output and "  write by thread (" in output
    assert "at /src/examples/bugs/shared_race.cuh:8" in output and output.endswith("racecheck: 1 finding\n")


def test_another_race_report_gets_blocking_launches(tmp_path, no_wheel):
    words = ["--tool", "racecheck", "--option=--racecheck-report=analysis", "--", "true"]
    output = python("-m", "rtkernels", "sanitize", *words, PATH=player(tmp_path, "race_analysis", "")).stdout
    assert "--force-blocking-launches --racecheck-report=analysis true" in output and "=hazard" not in output


def test_skipped_kernels_are_excluded_and_owned_up_to(tmp_path, no_wheel):
    words = ["--skip", "vendor", "--skip", "my_gemm", "--", "true"]
    output = python("-m", "rtkernels", "sanitize", *words, PATH=player(tmp_path, "clean", "")).stdout
    assert "--kernel-name-exclude kns=nvjet " in output and "--kernel-name-exclude kns=my_gemm true\n" in output
    assert output.endswith("Not seen: the kernels that --skip my_gemm left out.\nmemcheck: 0 findings\n")


def test_an_old_sanitizers_crash_in_a_skipped_kernel_names_the_mend(tmp_path, no_wheel):
    crash = "========= Internal Sanitizer Error: The Sanitizer failed to handle a hardware exception."
    path = player(tmp_path, "clean", f"print({crash!r}, file=open(options['--log-file'], 'a'))")
    status, report = as_json("sanitize", "--tool", "racecheck", "--skip", "vendor", "--", "true", PATH=path)
    assert status == 2 and "pip install -U nvidia-cuda-sanitizer-api" in report["error"]


def test_the_wheels_sanitizer_comes_first_and_a_command_without_cuda_is_not_clean(tmp_path):
    status, report = as_json("sanitize", "--", sys.executable, "-c", "", PATH=player(tmp_path, "clean", ""))
    assert status == 2 and "never used CUDA" in report["error"]


def test_a_pool_that_hides_overruns_is_owned_up_to_and_the_users_sitecustomize_still_runs(tmp_path, no_wheel):
    (tmp_path / "cupy.py").write_text("")
    (tmp_path / "sitecustomize.py").write_text("MINE = 7")
    path = player(tmp_path, "clean", "sys.exit(os.spawnv(os.P_WAIT, sys.argv[-3], sys.argv[-3:]))")
    command = [sys.executable, "-c", "import cupy, sitecustomize; exit(sitecustomize.MINE)"]
    _, report = as_json("sanitize", "--", *command, PATH=path)
    assert report["status"] == 7
    assert report["notes"] == ["Not seen: an overrun from one array into the next, for arrays in CuPy's pool."]


def test_a_command_that_skips_our_hook_and_an_option_that_narrows_the_check_are_owned_up_to(tmp_path, no_wheel):
    path, script = player(tmp_path, "clean", ""), tmp_path / "compute-sanitizer"
    script.write_text(script.read_text().replace("\n", " -I\n", 1))
    unhooked, narrowed = as_json("sanitize", "--option=--launch-skip=9", "--", "true", PATH=path)[1]["notes"]
    assert "only with -I, -E or -S" in unhooked and narrowed == "Not seen: what --launch-skip left out."


def test_ctrl_c_is_passed_on_and_the_report_still_comes(tmp_path, no_wheel, monkeypatch):
    monkeypatch.setenv("PATH", player(tmp_path, "trap", "sys.exit(os.spawnv(os.P_WAIT, sys.argv[-3], sys.argv[-3:]))"))
    assert "1 finding; the command exited with status 7" in interrupted_server("memcheck", "")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--", sys.executable], "compute-sanitizer was not found"),
        (["--", "no-such-program"], "no-such-program was not found"),
        ([], "no command"),
        (["--skip", "a,b", "--", sys.executable], "--skip is 'a,b'"),
        (["--option=--save=x", "--", sys.executable], "--option is '--save=x'"),
    ],
)
def test_a_check_that_cannot_run(tmp_path, no_wheel, args, message):
    status, report = as_json("sanitize", *args, PATH=tmp_path, CUDA_HOME=tmp_path)
    assert status == 2 and message in report["error"]


# The real sanitizer

PLANTED = [
    ("out_of_bounds", "memcheck", "fill_positions", "out of bounds"),
    ("misaligned_load", "memcheck", "sum_heads", "misaligned"),
    ("shared_race", "racecheck", "reverse", "Race"),
    ("divergent_barrier", "synccheck", "differences", "Divergent"),
]


@needs("compute-sanitizer")
@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.mark.parametrize(("name", "tool", "kernel", "problem"), PLANTED)
    def test_a_planted_bug_is_found(self, name, tool, kernel, problem):
        status, report = as_json("sanitize", "--tool", tool, "--", *bug(name))
        (finding,) = report["findings"]
        assert (status, finding["kernel"]) == (1, kernel) and problem in finding["problem"]
        stacks = [each["stack"] for each in finding["accesses"] if each["thread"]]
        if tool == "synccheck":  # which may name either of the barriers that the threads are split between
            assert {line["source"].partition(";")[0] for (line,) in stacks} == {"__syncthreads()"}
        else:
            assert [line_of(BUGS / f"{name}.cuh")] in stacks

    @pytest.mark.parametrize(("name", "tool"), [planted[:2] for planted in PLANTED])
    def test_its_twin_is_clean(self, name, tool):
        clean = {"tool": tool, "status": 0, "findings": [], "notes": []}
        assert as_json("sanitize", "--tool", tool, "--", *bug(name, "--fixed")) == (0, clean)

    def test_racechecks_other_report_finds_it_too(self):
        words = ["--tool", "racecheck", "--option=--racecheck-report=analysis", "--", *bug("shared_race")]
        assert [finding["kernel"] for finding in as_json("sanitize", *words)[1]["findings"]] == ["reverse"]

    @pytest.mark.parametrize("wait", ["", "first.synchronize()", "rk.Event().record(first).synchronize()"])
    def test_memory_is_another_streams_only_after_a_wait(self, wait):
        code = f"""import rtkernels as rk
first, second = rk.Stream(), rk.Stream()
tokens = rk.sample_tokens(rk.to_device([[1, 2]], "float32"), stream=first)
{wait}
tokens.fill(0, second).numpy()"""
        _, report = as_json("sanitize", "--option=--track-stream-ordered-races=all", "--", sys.executable, "-c", code)
        assert [finding["problem"] for finding in report["findings"]] == ["Use-before-alloc race"] * (not wait)

    def test_an_overrun_that_torchs_allocator_would_hide(self):
        pytest.importorskip("triton")
        status, report = as_json("sanitize", "--", *bug("triton_overrun"))
        (finding,) = report["findings"]
        assert (status, finding["accesses"][0]["stack"]) == (1, [line_of(BUGS / "triton_overrun.py", "# BUG")])

    @pytest.mark.parametrize(
        ("flags", "args", "note"),
        [([], ["--fixed"], "graph captures"), (["--keep-torch-cache"], [], "went on caching")],
    )
    def test_what_torchs_allocator_still_hides_is_said(self, flags, args, note):
        pytest.importorskip("triton")
        status, report = as_json("sanitize", *flags, "--", *bug("triton_overrun", *args))
        assert (status, report["findings"]) == (0, []) and note in report["notes"][0]

    def test_torch_compiles_graphs_still_work(self):
        pytest.importorskip("torch")
        code = """import torch
f = torch.compile(lambda x: x.sin() + 1, backend="cudagraphs")
assert [f(torch.zeros(1, device="cuda")).item() for _ in range(4)] == [1] * 4"""
        status, report = as_json("sanitize", "--", sys.executable, "-c", code)
        assert status == 0 and "private pool" in report["notes"][-1]

    def test_vendor_libraries_can_be_left_out(self):
        pytest.importorskip("torch")
        code = """import runpy, torch
for rows in (1, 64, 512):
    (torch.ones(rows, 1024, device="cuda").bfloat16() @ torch.ones(1024, 1024, device="cuda").bfloat16()).sum().item()
runpy.run_module("examples.bugs.shared_race", None, "__main__")"""
        _, report = as_json("sanitize", "--tool", "racecheck", "--skip", "vendor", "--", sys.executable, "-c", code)
        assert [finding["kernel"] for finding in report.get("findings", ())] == ["reverse"], report

    def test_a_server_is_reported_on_after_ctrl_c(self):
        output = interrupted_server(
            "racecheck", "import runpy; runpy.run_module('examples.bugs.shared_race', None, '__main__')"
        )
        assert "shared_race.cuh:8" in output and "1 finding; the command exited with status 7" in output

    @pytest.mark.parametrize("part", [part.__name__ for part in PARTS])
    def test_no_kernel_has_a_race(self, part):
        """racecheck keeps about 1 GB for each launch of a matmul, so those go 25 at a time."""
        firsts = range(0, MATMUL_LAUNCHES.get(part, 0), 25)
        for window in [[f"--option=--launch-skip={first}", "--option=--launch-count=25"] for first in firsts] or [[]]:
            result = python("-m", "rtkernels", "sanitize", "--tool", "racecheck", *window, "--", *WORKLOAD, part)
            assert result.returncode == 0 and result.stdout.endswith("racecheck: 0 findings\n"), result.stdout

    @pytest.mark.parametrize("tool", [tool for tool in TOOLS if tool != "racecheck"])
    def test_every_kernel_and_a_whole_step_are_clean(self, tool):
        result = python("-m", "rtkernels", "sanitize", "--tool", tool, "--", *WORKLOAD)
        clean = f"never launched: []\n{tool}: 0 findings\n"
        assert (result.returncode, result.stdout) == (0, clean), result.stdout + result.stderr
