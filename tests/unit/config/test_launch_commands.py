import pytest

from memrepro.cli.arguments import split_workload
from memrepro.config.launch_commands import expand_launch_command, parse_workload
from memrepro.errors import UserError
from memrepro.schema.config import Experiment


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    (tmp_path / "t.py").touch()
    (tmp_path / "fsdp.yaml").write_text("distributed_type: FSDP\nnum_processes: 4\n")
    (tmp_path / "single.yaml").write_text("distributed_type: 'NO'\nnum_processes: 1\n")


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("python3.15 -u -W ignore", None),
        ("torchrun", 1),
        ("torchrun --standalone --nproc_per_node=8", 8),
        ("torchrun --nnodes 2:4 --nproc 8 --rdzv-endpoint node:1 -r 3", 16),
        ("python -m torch.distributed.run --nproc-per-node 2", 2),
        ("accelerate launch --mixed_precision bf16", None),
        ("accelerate launch --num_processes 8 --debug", 8),
        ("accelerate launch --config_file single.yaml", None),
        ("accelerate launch --config_file fsdp.yaml", 4),
        ("accelerate launch --config-file=fsdp.yaml --num_processes=2", 2),
    ],
)
def test_command_is_split_at_the_script(launcher, ranks):
    workload = f"env A=1 {launcher} t.py -m x --nnodes 'a b'"
    experiment = expand_launch_command(Experiment(workload=workload, args=["last"]))
    assert experiment.workload == f"{launcher} t.py"
    assert experiment.args == ["-m", "x", "--nnodes", "a b", "last"]
    assert (experiment.env, experiment.ranks) == ({"A": "1"}, ranks)


def test_accelerate_uses_the_default_config(tmp_path):
    (tmp_path / "hf/accelerate").mkdir(parents=True)
    (tmp_path / "fsdp.yaml").rename(tmp_path / "hf/accelerate/default_config.yaml")
    assert parse_workload("accelerate launch t.py").rank_count == 4


def test_ranks_supply_a_count_that_the_command_leaves_open():
    experiment = Experiment(workload="torchrun --nproc-per-node gpu t.py", ranks=3)
    assert expand_launch_command(experiment).ranks == 3


@pytest.mark.parametrize(
    ("workload", "ranks", "message"),
    [
        ("torchrun --nproc-per-nodes 8 t.py", None, "Did you mean 'nproc-per-node'"),
        ("torchrun --nproc-per-node gpu t.py", None, "--ranks 8"),
        ("torchrun --nproc-per-node 0 t.py", None, "from 1 to 16384, not '0'"),
        ("torchrun --nproc-per-node 2 t.py", 4, "ranks=4, but the launch command starts 2"),
        ("torchrun --nproc-per-node 2", None, "needs a script"),
        ("torchrun --no-python t.py", None, "must be Python"),
        ("accelerate launch --mixed_precision {p} t.py", None, "{p} precedes the script"),
        ("accelerate launch --config_file gone.yaml t.py", None, "cannot read .* gone.yaml"),
        ("accelerate config", None, "expected `accelerate launch`"),
        ("/other/bin/python t.py", None, "another environment"),
        ("python -c pass", None, "python -c is not supported"),
        ("python gone.py", None, "gone.py does not exist"),
        ("-m pkg/t.py", None, "takes a module's name"),
    ],
)
def test_invalid_command_names_the_cause(workload, ranks, message):
    with pytest.raises(UserError, match=message):
        expand_launch_command(Experiment(workload=workload, ranks=ranks))


def test_arguments_after_a_file_are_never_a_command():
    assert split_workload(["t.py", "a=1"], None, ["python"]) == ("t.py", ["a=1"], ["python"])
    assert split_workload(["a=1"], None, ["python", "t.py"]) == ("python t.py", ["a=1"], None)
    with pytest.raises(UserError, match="python, torchrun or accelerate launch"):
        split_workload([], None, ["bash", "run.sh"])
