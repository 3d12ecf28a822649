"""gradserve info, grad and compare."""

import json
import pickle

import click
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

from gradserve.commands.arguments import flags_of
from gradserve_core.gradients import Gradients
from gradserve_service.cli import main

X, OUT_GRAD = np.array([[3, 0, 5, 2], [1, 2, 1, 1]], "f4"), np.array([[1, 2, 3, 4], [1] * 4], "f4")
X_GRAD = np.array([[1, 171, 0, 0], [7, 3, 4, 2]], "f4")


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", x=X, out_grad=OUT_GRAD)

    def invoke(line, status=0):
        done = CliRunner().invoke(
            main, line, env={"GRADSERVE_URL": server.url}, catch_exceptions=False
        )
        assert done.exit_code == status, done.output
        return done.output

    return invoke


def test_info_and_every_ops_help(run):
    for op in json.loads(run("info"))["ops"]:
        assert "--out-grad" in run(f"grad {op} --help")
        assert "--max-ulps" in run(f"compare {op} --help")


def test_a_new_ops_flags_follow_its_signature(monkeypatch):
    def roll_grad(self, out_grad, *, shift: int = 1, wraps: bool = True, back: bool = False): ...

    monkeypatch.setattr(Gradients, "roll_grad", roll_grad, raising=False)
    command = click.Command("roll", params=flags_of("roll"))
    found = command.make_context("roll", ["--shift", "2", "--back"]).params
    assert (found["shift"], found["wraps"], found["back"]) == (2, None, True)


def test_each_kind_of_file(run):
    np.save("fortran.npy", np.asfortranarray(X))
    np.save("big.npy", OUT_GRAD.astype(">f4"))
    np.savez_compressed("odd.npz", a=np.asfortranarray(X.astype(">f4")), b=OUT_GRAD)
    safetensors.numpy.save_file({"x": X, "out_grad": OUT_GRAD, "other": X}, "in.safetensors")
    for inputs in [
        "in.npz",
        "in.safetensors",
        "--x fortran.npy --out-grad big.npy",
        "--x odd.npz:a --out-grad odd.npz:b",
    ]:
        assert (
            run(f"grad cumprod {inputs} --axis -1 -o out.npy")
            == "x_grad float32[2, 4] in out.npy\n"
        )
        np.testing.assert_array_equal(np.load("out.npy"), X_GRAD, strict=True)
    assert "171." in run("grad cumprod in.npz --dim 1")


def test_bfloat16(run):
    brain = {"x": X.astype(ml_dtypes.bfloat16), "out_grad": OUT_GRAD.astype(ml_dtypes.bfloat16)}
    safetensors.numpy.save_file(brain, "in.safetensors")
    for name in ("out.safetensors", "out.npy", "out.npz"):
        run(f"grad cumprod in.safetensors --axis 1 -o {name}")
        assert "bfloat16[2, 4]: all 8" in run(
            f"compare cumprod in.safetensors --axis 1 --x-grad {name}"
        )
    assert (safetensors.numpy.load_file("out.safetensors")["x_grad"] == X_GRAD).all()


def test_shapes_indices_and_orders(run):
    np.savez("small.npz", out_grad=np.float32([[10], [20]]), indices=[[3], [0]])
    for line, wanted in {
        "sum small.npz --x-shape 2,2 --axis 1": [[10, 10], [20, 20]],
        "topk small.npz --x in.npz": [[0, 0, 0, 10], [20, 0, 0, 0]],
        "p_norm small.npz --x in.npz --porder inf --ties full": [[0, 0, 10, 0], [0, 20, 0, 0]],
        "set_value in.npz --index '0, None, ::-2' --value-shape 2": [[1, 0, 3, 0], [1] * 4],
    }.items():
        run(f"grad {line} -o out.npz")
        assert np.load("out.npz")["x_grad"].tolist() == wanted
    assert np.load("out.npz")["value_grad"].tolist() == [4, 2]
    assert run("compare set_value in.npz out.npz --index '[0, None, ::-2]'").count("within") == 2


def test_compare_reports_the_worst_elements_in_ulps(run):
    theirs = X_GRAD.copy()
    theirs.view("i4")[1, 1] += 3
    np.save("near.npy", theirs)
    line = "compare cumprod in.npz --axis 1 --x-grad"
    assert "all 8 within 4 ulps\n  worst 3 ulps" in run(f"{line} near.npy")
    assert "1 of 8 past 2 ulps" in run(f"{line} near.npy --max-ulps 2", 1)
    theirs[0, 1:3] = np.nan, 1e-9
    np.save("far.npy", theirs)
    assert run(f"{line} far.npy --atol 1e-8", 1).splitlines()[2:] == [
        "  [0, 1]: yours nan, exact 171, inf ulps",
        "  [1, 1]: yours 3.00000072, exact 3, 3 ulps",
    ]


def plain_cumprod_grad(x, out_grad):
    sums = np.cumsum((np.cumprod(x, 1) * out_grad)[:, ::-1], 1)[:, ::-1]
    return sums / x


def plain_norm_grad(x, out_grad):
    norms = np.sum(abs(x) ** 3, 1, keepdims=True) ** np.float32(1 / 3)
    return x * abs(x) * out_grad[:, None] / norms**2


def plain_logsumexp_grad(x, out_grad):
    return np.exp(x - np.log(np.sum(np.exp(x), 1, keepdims=True))) * out_grad[:, None]


@pytest.mark.parametrize(
    ("line", "formula"),
    [
        ("cumprod --axis 1", plain_cumprod_grad),
        ("p_norm --porder 3", plain_norm_grad),
        ("logsumexp --axis 1", plain_logsumexp_grad),
    ],
)
def test_compare_holds_a_textbook_float32_gradient_to_the_error_bound(run, line, formula):
    rng, is_scan = np.random.default_rng(0), "cumprod" in line
    x = rng.normal(is_scan, 0.05 if is_scan else 9, (64, 256)).astype("f4")
    out_grad = rng.standard_normal(x.shape if is_scan else 64, "f4")
    theirs = formula(x, out_grad)
    np.savez("case.npz", x=x, out_grad=out_grad, x_grad=theirs)
    assert "all 16,384 within the error bound" in run(f"compare {line} case.npz")
    assert "past 4 ulps" in run(f"compare {line} case.npz --max-ulps 4", 1)
    row, column = np.unravel_index(abs(theirs).argmax(), theirs.shape)
    theirs[row, column] *= 1.001
    np.save("wrong.npy", theirs)
    lines = run(f"compare {line} case.npz --x-grad wrong.npy", 1).splitlines()
    assert lines[0].endswith("1 of 16,384 past the error bound")
    assert lines[2].startswith(f"  [{row}, {column}]")


def test_compare_allows_for_a_window_whose_sum_cancels(run):
    out_grad = np.float32([1e4, 1e-3, -1e4])
    for total, status in ((np.sum(out_grad), 0), (np.float32(1), 1)):
        np.savez("case.npz", out_grad=out_grad, value_grad=total)
        assert "the error bound" in run("compare set_value case.npz --index :", status)


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
def test_an_output_has_the_usual_mode_and_is_written_through_a_link(run, tmp_path, suffix):
    (usual := tmp_path / "usual").touch()
    (link := tmp_path / f"link.{suffix}").symlink_to(target := tmp_path / "target")
    run(f"grad cumprod in.npz --axis 1 -o {link.name}")
    assert link.is_symlink()
    assert target.stat().st_mode == usual.stat().st_mode
    target.chmod(0o640)
    run(f"grad cumprod in.npz --axis 1 -o {link.name}")
    assert target.stat().st_mode & 0o777 == 0o640
    assert "all 8 within" in run(f"compare cumprod in.npz --axis 1 --x-grad {link.name}")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("grad cumprod objects.npz --axis 0", "never unpickled"),
        ("grad cumprod in.npz --x objects.npy --axis 0", "never unpickled"),
        ("grad cumprod in.npz --x pickle.npy --axis 0", "cannot read pickle.npy"),
        ("grad cumprod model.pt --axis 0", "never read"),
        ("grad cumprod cut.npz --axis 0", "cannot read cut.npz"),
        ("grad cumprod missing.safetensors --axis 0", "No such file"),
        ("grad cumprod --x in.npz:y --axis 0", "but 'x', 'out_grad'"),
        ("grad cumprod --x in.npz --axis 0", "needs --out-grad"),
        ("grad cumprod in.npz", "axis is required"),
        ("grad cumprod in.npz in.npz --axis 0", "both have x"),
        ("grad cumprod in.npz exclusive.npy --axis 0", "pass --exclusive"),
        ("grad sum in.npz --x-shape 3,3", "must agree"),
        ("compare cumprod in.npz --axis 0 --max-ulps nan", "NaN"),
        ("grad cumprod in.npz --axis 0 -o in.npz", "one of the inputs"),
        ("grad cumprod in.npz --axis 0 -o no/out.npy", "folder"),
        ("grad sum --out-grad z.npy --x-shape 2 -o a.safetensors --url unix://no", "no complex128"),
        ("grad set_value in.npz --index 0 --value-shape 4 -o out.npy", ".npz or .safetensors"),
        ("grad set_value in.npz --index 'print(1)'", "not an index"),
        ("compare cumprod in.npz --axis 0 --x-grad wide.npy", "must be float32[2, 4]"),
    ],
)
def test_mistakes_are_named(run, tmp_path, line, says):
    np.savez("objects.npz", x=np.array([{}]), out_grad=X)
    np.save("objects.npy", np.array([{}]))
    np.save("exclusive.npy", True)
    np.save("z.npy", 1j)
    np.save("wide.npy", X.astype("f8"))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(X))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "in.npz").read_bytes()[:200])
    assert says in run(line, 2)
    assert (np.load("in.npz")["x"] == X).all()
