import json
import random
import zipfile

import ml_dtypes
import numpy as np
import pytest

from tests.support import DRAFTS, DRAFTS_FILE, python

SMALL = {"log_probs": np.log([[0.6, 0.3], [0.9, 0.1]]), "token_ids": [[11, 12], [21, 22]]}


def test_drawing(run, tmp_path):
    np.savez(tmp_path / "a.npz", **SMALL, root_tokens=5)
    status, out, _ = run("tree", tmp_path / "a.npz", "--budget", 3, "--device", "cpu")
    assert status == 0
    assert out.splitlines()[2:] == [
        "Draft 0: 4 nodes, depth 2, 2.44 tokens expected a step",
        "5 (root)  100.00% ██████████ #0",
        "├─ 11      60.00% ██████     #1",
        "│  └─ 21   54.00% █████      #2",
        "└─ 12      30.00% ███        #3",
    ]


def test_json(run, device):
    status, out, _ = run("tree", DRAFTS_FILE, "--budget", 20, "--json", "--device", device)
    tree = json.loads(out)
    assert status == 0 and tree["device"].startswith(device) and tree["max_depth"] == 15
    assert tree["tokens"] == DRAFTS["tokens"][:, :21].tolist()


def test_it_says_when_there_is_no_gpu_even_on_an_ascii_terminal():
    result = python(
        "-m", "rtkernels", "tree", DRAFTS_FILE, "--row", 8, CUDA_VISIBLE_DEVICES="", PYTHONIOENCODING="ascii"
    )
    assert "Built on cpu (the NumPy reference, as there is no GPU)" in result.stdout and "|- 506" in result.stdout


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda file: None, "is empty"),
        (lambda file: file.write(b"a,b\n1,2\n"), "not a .npz"),
        (lambda file: np.save(file, SMALL["log_probs"]), "one .npy array"),
        (lambda file: file.write(DRAFTS_FILE.read_bytes()[:9999]), "cut short"),
        (lambda file: np.savez(file, *SMALL.values()), "no log_probs or token_ids; it holds arr_0, arr_1"),
        (lambda file: np.savez(file, **SMALL, root_tokens=None), "root_tokens can't be read"),
        (lambda file: np.savez(file, **SMALL | {"log_probs": np.exp(SMALL["log_probs"])}), "probabilities"),
        (lambda file: np.savez(file, **SMALL | {"log_probs": SMALL["log_probs"][:, ::-1]}), "descending"),
        (
            lambda file: np.savez(file, **SMALL | {"log_probs": SMALL["log_probs"].astype(ml_dtypes.bfloat16)}),
            "float32",
        ),
    ],
)
def test_a_wrong_file_is_explained(run, tmp_path, save, message):
    with open(tmp_path / "a.npz", "wb") as file:
        save(file)
    status, out, errors = run("tree", tmp_path / "a.npz", "--device", "cpu")
    assert (status, out) == (2, "") and message in errors and "a.npz" in errors


@pytest.mark.parametrize("args", [["absent.npz"], [DRAFTS_FILE, "--budget", 9999], [DRAFTS_FILE, "--row", 16]])
def test_a_wrong_call_is_explained(run, args):
    status, out, _ = run("tree", *args, "--device", "cpu", "--json")
    assert status == 2 and str(args[-1]) in json.loads(out)["error"]


def test_row_builds_only_that_draft(run, tmp_path):
    log_probs = np.stack([np.full((2, 2), np.nan), SMALL["log_probs"]])
    np.savez(tmp_path / "a.npz", log_probs=log_probs, token_ids=[SMALL["token_ids"]] * 2, root_tokens=[4, 5])
    status, out, _ = run("tree", tmp_path / "a.npz", "--row", 1, "--budget", 2, "--device", "cpu", "--json")
    assert status == 0 and json.loads(out)["tokens"] == [5, 11, 21]
    assert "Draft 1:" in run("tree", tmp_path / "a.npz", "--row", 1, "--device", "cpu")[1]
    assert "row 0: log_probs[0, 0] is nan" in run("tree", tmp_path / "a.npz", "--row", 0, "--device", "cpu")[2]


@pytest.mark.parametrize("others", [{"root_token": 5}, {"root_tokens": 5, "budgets": 1}])
def test_an_array_that_is_ignored_is_named(run, tmp_path, others):
    np.savez(tmp_path / "a.npz", **SMALL, **others)
    status, _, errors = run("tree", tmp_path / "a.npz", "--device", "cpu")
    assert status == 0 and "root_tokens" in errors and errors.endswith(f"Ignored: {list(others)[-1]}\n")


@pytest.mark.parametrize("huge", ["unpacked", "claimed", "trees"])
def test_a_huge_file_is_refused_before_it_is_read(run, tmp_path, huge):
    path = tmp_path / "a.npz"
    if huge == "claimed":
        with zipfile.ZipFile(path, "w") as archive:
            for name in SMALL:
                with archive.open(f"{name}.npy", "w") as file:
                    header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 20, 1 << 20)}
                    np.lib.format.write_array_header_1_0(file, header)
    else:
        zeros = np.broadcast_to(np.int8(0), (65535, 1, 1025 if huge == "unpacked" else 1))
        np.savez_compressed(path, log_probs=zeros if huge == "unpacked" else zeros.astype("f"), token_ids=[0])
    status, _, errors = run("tree", path, "--budget", 2048, "--device", "cpu")
    assert status == 2 and "the limit is" in errors


def test_damage_anywhere_in_the_file_gives_a_message(run, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **SMALL)
    good, rng, statuses = (tmp_path / "a.npz").read_bytes(), random.Random(0), set()
    for _ in range(100):
        data = bytearray(good)
        data[rng.randrange(len(data))] = rng.randrange(256)
        (tmp_path / "a.npz").write_bytes(data)
        status, _, errors = run("tree", tmp_path / "a.npz", "--budget", 2, "--device", "cpu")
        assert status == 0 or "a.npz" in errors
        statuses.add(status)
    assert statuses == {0, 2}
