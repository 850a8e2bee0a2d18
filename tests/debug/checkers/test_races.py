import inspect

import numpy as np
import pytest

import rtkernels as rk
from examples import sparse_layer
from examples.bugs import index_key_race, wrong_stream
from examples.decode import Decoder, graph_of
from rtkernels import debug
from rtkernels.runtime.driver import cu
from tests.emulator.driver import Driver
from tests.support import KERNELS, python, stall, torch_capture

SCALE = rk.Kernel(KERNELS / "portable.cuh", "scale<float>", strided=True)
pytestmark = pytest.mark.usefixtures("cuda")


def copy(source, target, stream):
    SCALE.launch(1, 4, source, target, 1, 1, stream=stream)


@pytest.fixture
def found():
    with debug.checks("races", quiet=True) as report:
        yield report.findings


@pytest.fixture
def a():
    return rk.Stream()


@pytest.fixture
def b():
    return rk.Stream()


@pytest.fixture
def x():
    return rk.empty((8, 8)).fill(0)


def test_a_report_names_both_sides_the_overlap_and_the_mend(found, a, b, x):
    line = inspect.currentframe().f_lineno
    for _ in range(3):
        x[:3].fill(1, a)
        SCALE.launch(1, 4, x[2:], x[7], 1, 1, stream=b)
    (race, _) = found  # and the next fill with this launch, each once
    assert race.certain and list(race.sites) == [("fill", __file__, line + 2), ("scale<float>", __file__, line + 3)]
    assert "reads argument 0 (in): float32 [6, 8]" in race.message and "bytes 0 to 32 of" in race.message
    assert f"stream {b.handle:#x} wait for stream {a.handle:#x}" in race.mend


@pytest.mark.parametrize(
    "order",
    [
        lambda a, b, x: b.wait(a),
        lambda a, b, x: b.wait(rk.Event().record(a)),
        lambda a, b, x: (c := rk.Stream(), c.wait(a), b.wait(c)),
        lambda a, b, x: a.synchronize(),
        lambda a, b, x: rk.Event().record(a).synchronize(),
        lambda a, b, x: x.numpy(),
        lambda a, b, x: debug.declare_wait(b, a),
        lambda a, b, x: debug.declare_host_wait(a),
        lambda a, b, x: debug.declare_host_wait(),
    ],
)
def test_what_orders_work(found, a, b, x, order):
    x.fill(1, a)
    order(a, b, x)
    x.fill(2, b)
    assert not found


def test_what_does_not(found, a, b, x):
    early = rk.Event().record(a)
    x.fill(1, a)
    b.wait(early), a.wait(b), b.synchronize(), rk.empty(1).fill(0)
    x.fill(2, b)
    assert len(found) == 1


def test_reads_and_interleaved_views_do_not_conflict(found, a, b, x):
    copy(x[0, 4:], x[1:, :4], a)
    copy(x[0, 4:], x[1:, 4:], b)
    assert not found
    copy(x[0, 4:], x[5, 3:], b)
    assert len(found) == 1


def test_declared_work_and_disjoint_writes(found, a, b, x):
    with debug.disjoint(x):
        x.fill(1, a), x.fill(1, b)
    assert not found
    a.wait(b)
    debug.declare("all_reduce", reads=[x], stream=b)
    assert [site.name for site in found[0].sites] == ["fill", "all_reduce"]


def test_our_allocator_reuses_memory_safely_and_anothers_may_not(found, a, b, x):
    for _ in range(20):
        rk.empty(64).fill(0, a), rk.empty(64).fill(0, b)
    assert not found
    x.reshape(-1)[:32].view(np.int32).fill(1, a)  # a caller's own arena, handed out twice
    x.reshape(-1)[16:].view("float16").fill(1, b)
    assert len(found) == 1


@pytest.mark.parametrize("ordered", [False, True])
def test_a_graphs_edges_decide_and_it_is_drawn(a, b, x, ordered):
    with debug.checks("races", quiet=True) as report, rk.capture(a) as graph:
        b.wait(a)
        x.fill(1, a)
        if ordered:
            b.wait(a)
        copy(x, rk.empty(4), b)
        a.wait(b)
        x.fill(2, a)
    assert len(report.findings) == (not ordered)
    assert ("0 -> 1 [color=red" in report.draw(graph)) == (not ordered) and "1 -> 2\n" in report.draw()


def test_a_replay_races_with_eager_work(found, a, b, x):
    with rk.capture(a) as graph:
        x.fill(1)
    x.fill(2, b)
    assert not found
    graph.replay()
    assert "replayed at" in found[0].message


def test_correct_programs_that_are_easy_to_mistake(found, a, b, x):
    with rk.capture(a) as graph:
        debug.declare("first", writes=[x])
        rk.empty(1).fill(1)
        debug.declare("raw", writes=[x])
        x.fill(2)
    graph.replay(a), graph.replay(b), b.synchronize()
    for part in x.reshape(32, 2):
        part.fill(1, rk.Stream())
    x.numpy()
    assert not found


def test_disjoint_covers_only_the_arrays_named(found, a, b, x):
    with debug.disjoint(x[:1]):
        x.fill(1, a), x.fill(2, b)
    assert len(found) == 1


def test_a_graph_from_before_the_check_is_not_silently_passed(x):
    graph = graph_of(lambda: x.fill(1))
    with debug.checks("races"), pytest.warns(rk.RtkernelsWarning, match="isn't checked"):
        graph.replay()


@pytest.mark.parametrize("fixed", [False, True])
def test_the_planted_read_back(found, fixed):
    wrong_stream.main(fixed, work=1)
    assert [[site.name for site in race.sites] for race in found] == [["project", "copy_from"]] * (not fixed)


@pytest.mark.parametrize(("fixed", "in_graph"), [(False, False), (False, True), (True, False), (True, True)])
def test_the_planted_index_key_race_is_found_however_the_timing_goes(found, fixed, in_graph):
    index_key_race.corrupt_slots(fixed, 4, in_graph)
    assert [[site.name for site in race.sites] for race in found] == [["project", "store_index_k"]] * (not fixed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("wait", [True, False])
def test_the_sparse_layer_is_clean_only_with_its_wait(found, wait, monkeypatch):
    def late(layer, place=sparse_layer.Layer.place):
        stall(layer.main, 20)
        return place(layer)

    monkeypatch.setattr(sparse_layer.Layer, "place", late)
    stray = sparse_layer.stray_slots(wait)
    assert bool(stray) == (not wait and not Driver.installed)  # the emulator replays a graph in the order of capture
    names = {site.name for race in found for site in race.sites}
    assert names == (set() if wait else {"tree_slots", "store_kv", "pool_entries"})


@pytest.mark.gpu
def test_the_planted_races_really_corrupt():
    assert not wrong_stream.main(False) and wrong_stream.main(True)
    assert index_key_race.corrupt_slots(False, 4, True) > 0
    assert index_key_race.corrupt_slots(False, 1, True) == index_key_race.corrupt_slots(True, 4, True) == 0


@pytest.mark.gpu
def test_the_whole_step_is_clean_and_its_pdl_edges_are_drawn():
    with debug.checks("races", "canaries", "nans") as report, rk.Stream():
        decoder = Decoder(range(3), [60, 20, 40], temperature=0.5)
        decoder.step()
        graph = graph_of(decoder.step)
        while not decoder.finished():
            graph.replay()
    assert not report.findings
    with debug.checks("races") as report:
        assert ("label=PDL" in report.draw(graph_of(decoder.step))) == (
            rk.runtime.device.get_device().capability >= (9, 0)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("ordered", [False, True])
def test_our_launches_on_torchs_streams_eagerly_and_in_a_graph(ordered):
    torch = pytest.importorskip("torch")
    x, y, side = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.Stream()

    def work():
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        copy(y, x, None)
        if ordered:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            copy(x, torch.empty(4, device="cuda"), None)
        main.wait_stream(side)

    with debug.checks("races", quiet=True) as eager:
        work()
    with debug.checks("races", quiet=True) as captured, torch_capture(torch, torch.cuda.CUDAGraph()):
        work()
    assert [race.certain for race in eager.findings] == [True] * (not ordered)
    assert [race.certain for race in captured.findings] == [True] * (not ordered)


def test_a_report_ends_with_what_was_checked_and_what_was_not(a, x, capsys):
    with rk.capture(a) as earlier:
        x.fill(0)
    with debug.checks("races") as report, pytest.warns(rk.RtkernelsWarning):
        with rk.capture(a) as graph:
            x.fill(1)
            (status,) = cu.cuMemsetD8Async(x.ptr, 0, 4, a.handle)  # undescribed, but no kernel
            bare = SCALE.prepare(1, 1, x, x, 1, 1)._launch
            bare.issue(a)
        graph.replay(), earlier.replay()
    assert not status and report.checked == {"rtkernels call": 1, "graph replay": 1}
    undescribed, from_before, _ = report.unseen
    assert undescribed.startswith(f"1 kernel node that nobody described, in the graph captured at {__file__}:")
    assert undescribed.endswith(": scale") and "captured with the checks off" in from_before
    assert capsys.readouterr().err == f"{report}\n" and from_before in str(report)


@pytest.mark.gpu
def test_the_setting_needs_no_code_change():
    result = python("-m", "examples.bugs.wrong_stream", RTKERNELS_DEBUG="races,nans,canaries,trace")
    assert "rtkernels races: a race" in result.stderr and "rtkernels trace: project at" in result.stderr
    assert result.stderr.endswith(": 1 found\n")


def test_a_wrong_setting_is_named():
    assert "there is no check 'race'" in python("-c", "import rtkernels", RTKERNELS_DEBUG="race").stderr
