"""Nothing is lost from a run folder, nothing outside it is touched, and no file in it can do harm."""

import contextlib
import json
import os
import random
import shutil
import signal
import tomllib
import tracemalloc
import zipfile

import pytest
import safetensors.torch
import tomli_w

import rollick
from rollick.data.replay_buffers.storages.memory import CapacityError
from rollick.training import Run, evaluate, export, plot, resume
from rollick.training.results.plots import curves_of
from rollick.training.runs import policy_file
from rollick.training.runs.config import make_settings, saved_settings
from rollick.training.runs.metrics_reader import read_metrics
from tests.training.short_runs import every_file, results, short, stopped

PLAIN = {"capture": False, "total_frames": 192, "checkpoint_every": 32}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return short("ppo", tmp_path_factory.mktemp("run"), **PLAIN).path


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def halfway(tmp_path):
    return stopped("ppo", tmp_path / "run", share=0.5, **PLAIN)


def test_pruning_deletes_only_what_a_checkpoint_wrote(halfway):
    notes = [
        halfway / "checkpoints" / name / "notes.txt" for name in ("2024", "000000000001", "000000000064")
    ]
    for note in notes:
        note.parent.mkdir(exist_ok=True)
        note.write_text("mine")
    resume(halfway)
    assert [note.read_text() for note in notes] == ["mine"] * 3
    assert list(notes[-1].parent.iterdir()) == [notes[-1]]


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/000000000064", "tensorboard", ".lock"])
def test_nothing_is_written_through_a_link_without_trust(name, halfway, tmp_path):
    outside = tmp_path / "outside"
    shutil.move(halfway / name, outside) if (halfway / name).exists() else outside.mkdir()
    (halfway / name).symlink_to(outside)
    before = every_file(tmp_path)
    with pytest.raises(PermissionError, match=r"is a link.*--trust"):
        resume(halfway)
    assert every_file(tmp_path) == before


@pytest.mark.parametrize("name", ["metrics.csv", "policy.safetensors", "summary.json"])
def test_a_linked_file_is_replaced_and_not_written_through(name, halfway, tmp_path, finished):
    (tmp_path / "mine").write_text("mine")
    (halfway / name).unlink(missing_ok=True)
    (halfway / name).symlink_to(tmp_path / "mine")
    assert results(resume(halfway).path) == results(finished)
    assert (tmp_path / "mine").read_text() == "mine"


@pytest.mark.parametrize("lost", ["checkpoints", "checkpoints/*/manifest.json"])
def test_without_its_checkpoints_a_run_does_not_start_again_over_its_policy(lost, halfway):
    for path in list(halfway.glob(lost)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = every_file(halfway)
    with pytest.raises(FileNotFoundError, match="checkpoints are gone"):
        resume(halfway)
    assert every_file(halfway) == before


def test_nor_if_its_metrics_have_no_row_yet(tmp_path):
    path = stopped("ppo", tmp_path, log_every=1000, **PLAIN)
    shutil.rmtree(path / "checkpoints")
    with pytest.raises(FileNotFoundError, match="checkpoints are gone"):
        resume(path)


def test_a_finished_runs_metrics_are_made_again(copy, finished):
    (copy / "metrics.csv").unlink()
    with pytest.raises(FileNotFoundError, match="'rollick resume' makes it again"):
        plot(copy)
    assert results(resume(copy).path) == results(finished)


def test_a_buffer_that_does_not_fit_on_resuming_names_a_flag(tmp_path, monkeypatch):
    def loads(*_):
        raise CapacityError.of(300, 10**12, "cpu")

    path = stopped("dqn", tmp_path, **PLAIN)
    monkeypatch.setattr("rollick.data.ReplayBuffer.loads", loads)
    with pytest.raises(ValueError, match="--buffer-storage memmap"):
        resume(path)


CODE = {
    "algorithm": "py:canary:Code",
    "env": "canary:CartPole-v1",
    "encoder": "py:canary:Code",
    "wrappers": ["canary:Code"],
    "env_kwargs": {"inner": [{"id": "canary:CartPole-v1"}]},
}


def meddle(run, outside, draws):
    """Do to a run what a copy, a tidy-up or its sender may have done. Return the files that are not the run's."""
    if draws.random() < 0.4:
        name, values = draws.choice(list(CODE)), tomllib.loads((run / "config.toml").read_text())
        (run / "config.toml").write_text(tomli_w.dumps(values | {name: CODE[name]}))
    for number in range(draws.randint(0, 2)):
        part = draws.choice(sorted(path for path in run.rglob("*") if len(path.relative_to(run).parts) < 4))
        moved = shutil.move(part, outside / str(number))
        if draws.random() < 0.5:
            part.symlink_to(moved)
    folders = sorted(path for path in [run, *run.rglob("*")] if path.is_dir() and not path.is_symlink())
    notes = [
        draws.choice(folders) / draws.choice([".", "2024", "000000000001"]) / "notes.txt" for _ in range(3)
    ]
    for note in notes:
        note.parent.mkdir(exist_ok=True)
        note.write_text("mine")
    return notes


@pytest.mark.filterwarnings("ignore")
def test_whatever_a_folder_holds_nothing_runs_and_only_our_own_files_change(
    halfway, finished, tmp_path, monkeypatch
):
    (tmp_path / "canary.py").write_text("raise SystemExit('imported without trust')")
    monkeypatch.syspath_prepend(tmp_path)
    draws, resumed = random.Random(0), 0
    for case in range(40):
        run = shutil.copytree(draws.choice([halfway, finished]), tmp_path / f"run{case}")
        (outside := tmp_path / f"outside{case}").mkdir()
        notes = meddle(run, outside, draws)
        before = every_file(outside)
        for read in (rollick.load, evaluate, lambda path: curves_of([path], None)):
            with contextlib.suppress(ValueError, FileNotFoundError, PermissionError):
                read(run)
        inside = every_file(run)
        try:
            resume(run)
        except (ValueError, FileNotFoundError, PermissionError):
            assert every_file(run) == inside, case
        else:
            resumed += 1
            assert results(run) == results(finished), case
        assert every_file(outside) == before, case
        assert sum(path.read_text() == "mine" for path in run.rglob("notes.txt")) == len(set(notes)), case
    assert 10 < resumed < 35


@pytest.mark.parametrize("name", ["policy.safetensors", "summary.json"])
@pytest.mark.parametrize("spoil", [os.remove, lambda path: path.write_text("{")])
def test_a_finished_runs_policy_and_summary_are_made_again(name, spoil, copy, finished):
    spoil(copy / name)
    assert resume(copy).summary == Run(finished).summary
    assert results(copy) == results(finished)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_export_holds_no_path_of_this_machine(suffix, finished, tmp_path):
    export(finished, tmp_path / f"policy{suffix}")
    content = (tmp_path / f"policy{suffix}").read_bytes()
    if suffix == ".pt2":
        with zipfile.ZipFile(tmp_path / "policy.pt2") as archive:
            content = b"".join(map(archive.read, archive.namelist()))
    for place in (os.path.dirname(rollick.__file__), "site-packages", str(tmp_path)):
        assert place.encode() not in content


def test_an_export_to_a_full_disk_is_an_error(finished, tmp_path, monkeypatch):
    @contextlib.contextmanager
    def on_a_full_disk(path):
        yield type(path)("/dev/full")

    monkeypatch.setattr("rollick.training.results.exporting.atomic_file", on_a_full_disk)
    with pytest.raises(OSError, match="No space left"):
        export(finished, tmp_path / "policy.pt2")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace("-", "\N{MINUS SIGN}").encode(),
        lambda text: text.replace("\n", ",caf\xe9\r\n").encode("cp1252"),
        lambda text: (text.partition("\n")[0].title() + "\n" + text.partition("\n")[2]).encode("utf-8-sig"),
    ],
)
def test_metrics_that_a_spreadsheet_saved_read_the_same(resave, copy, finished):
    (copy / "metrics.csv").write_bytes(resave((copy / "metrics.csv").read_text()))
    assert Run(copy).metrics == Run(finished).metrics


@contextlib.contextmanager
def little_memory_and_time():
    """Also catches torch's allocations, whose giant sizes here would fail, and a hang."""
    earlier = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("It has not ended."))
    signal.setitimer(signal.ITIMER_VIRTUAL, 120)
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)


def with_header(path, change):
    """Rewrite a policy file with another header, and the checksum that fits it."""
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["rollick"])
    tensors = safetensors.torch.load(path.read_bytes())
    change(header)
    header["sha256"] = policy_file._digest(tensors, header.get("specs"))
    path.write_bytes(safetensors.torch.save(tensors, {"rollick": json.dumps(header)}))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_envs": "1e7"}, "num_envs must be between 1 and"),
        ({"num_envs": "1e6", "steps_per_batch": 8}, "limit is 65,536"),
        ({"hidden_sizes": "1e6"}, "hidden_sizes must be between"),
        ({"hidden_sizes": [60_000] * 2}, "With this hidden_sizes, one network has"),
        ({"hidden_sizes": [2] * 300}, "hidden_sizes has 300 items"),
        ({"batch_size": "1e10"}, "batch_size must be between"),
        ({"num_envs": 10_000, "steps_per_batch": 10_000}, "num_envs times steps_per_batch"),
    ],
)
def test_a_size_past_its_limit_is_refused_by_name(flags, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        short("dqn", tmp_path / "run", **flags)
    assert not list(tmp_path.iterdir())


def test_a_file_that_claims_a_giant_network_builds_none(copy):
    config = (copy / "config.toml").read_text()
    (copy / "config.toml").write_text(config.replace("    8,", "    30000, 30000,"))
    with pytest.raises(ValueError, match="does not fit the networks"):
        rollick.load(copy)
    (copy / "config.toml").write_text(config)
    for size in (10**7, 10**12):
        entry = {"key": ["observation"], "kind": "Unbounded", "shape": [size], "dtype": "float32"}
        with_header(
            copy / "policy.safetensors",
            lambda header, entry=entry: header["specs"].update(observations=[entry]),
        )
        with little_memory_and_time(), pytest.raises(ValueError, match=r"does not fit the networks|limit is"):
            rollick.load(copy)


def test_a_long_dotted_key_is_refused_at_once(tmp_path):
    (tmp_path / "config.toml").write_text(".".join(["a", '","'] * 10_000) + " = 1")
    with little_memory_and_time(), pytest.raises(ValueError, match="nested more than 32"):
        make_settings("ppo", "CartPole-v1", config=tmp_path / "config.toml")


PIECES = [
    b"",
    b"\0",
    b"\xff\xfe",
    b"\n",
    b"\r",
    b'"',
    b"'''",
    b",",
    b";",
    b"[" * 3000,
    b"{a=" * 3000,
    b"=",
    b".",
    b"-",
]
PIECES += [
    b"9" * 5000,
    b"1e999",
    b"nan",
    b"true",
    b"\\",
    b"#",
    b"1979-05-27",
    b"py:a:b",
    b"[]",
    b"{}",
    b"\xc2\xa0",
]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    1.5,
    "",
    "x",
    "inf",
    [],
    [0],
    [-1],
    [[1]],
    [2**40],
    {},
    {"a": 1},
    "load",
]


@pytest.mark.parametrize(("name", "read"), [("config.toml", saved_settings), ("metrics.csv", read_metrics)])
def test_a_mangled_text_file_gives_a_result_or_a_refusal_that_names_it(name, read, copy):
    draws, sound, refusals = random.Random(0), (copy / name).read_bytes(), 0
    with little_memory_and_time():
        for _ in range(150):
            data = bytearray(sound)
            for _ in range(draws.randint(1, 2)):
                start = draws.randrange(len(data))
                data[start : start + draws.choice([0, 1, 5])] = draws.choice(PIECES)
            (copy / name).write_bytes(data)
            try:
                read(copy / name)
            except ValueError as error:
                refusals += 1
                assert name in str(error) or "algorithm" in str(error)
    assert 20 < refusals < 150


def places_in(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, (dict, list)):
            yield from places_in(value)


def test_a_mangled_policy_header_gives_a_policy_or_a_refusal(copy):
    draws, path, refusals = random.Random(0), copy / "policy.safetensors", 0
    sound = path.read_bytes()

    def mangle(header):
        holder, key = draws.choice(list(places_in(header)))
        holder[key] = draws.choice(ODD_VALUES)

    for _ in range(200):
        path.write_bytes(sound)
        with_header(path, mangle)
        try:
            with little_memory_and_time():
                rollick.load(copy)
        except ValueError as error:
            refusals += 1
            assert "policy.safetensors" in str(error)
    assert refusals > 100
