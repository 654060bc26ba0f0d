import json

from support import IMAGE, WORKLOADS, collect_records, run_cli, write_file

RANKS = WORKLOADS / "several_ranks.py"
WEIGHT_BYTES = 4 * 4 * 512**2


def get_category_sizes(rank):
    parts = rank["attribution"]["parts"]
    return parts["parameters"], parts["gradients"], parts["optimizer"]


def test_sharding_halves_each_category_on_two_ranks():
    ddp, fsdp, tensor = collect_records(
        "measure", RANKS, "kind=ddp,fsdp,tensor", "--ranks=2", "--steps=2"
    )
    for record, weight_bytes in (
        (ddp, WEIGHT_BYTES),
        (fsdp, WEIGHT_BYTES // 2),
        (tensor, WEIGHT_BYTES // 2),
    ):
        assert [rank["rank"] for rank in record["ranks"]] == [0, 1]
        for rank in record["ranks"]:
            parameters, gradients, optimizer = get_category_sizes(rank)
            # Adam also counts its steps, in four bytes for each parameter.
            assert (parameters, optimizer) == (weight_bytes, 2 * weight_bytes + 16)
            # FSDP2 peaks during the backward pass, when only some of the four layers are done.
            layers = range(5) if record is fsdp else [4]
            assert gradients in [weight_bytes * count // 4 for count in layers]
        assert record["time"] and record["children"] is None


def test_ranks_that_differ_or_fail():
    arguments = "kind=uneven,too_large,broken", "--ranks=2", "--json", "--device=cpu"
    result = run_cli("measure", RANKS, *arguments, "--image", IMAGE)
    uneven, too_large = map(json.loads, result.stdout.splitlines())
    # Rank 0's steps are cheaper, so it requests more of them than rank 1 does.
    small, large = (rank["peak_bytes"] for rank in uneven["ranks"])
    assert small < 10**8 < large == uneven["peak_bytes"]
    assert too_large["status"] == "oom" and too_large["reason"].startswith("rank 1: ")
    assert "rank 1: Traceback" in result.stderr and "ValueError: only here" in result.stderr
    assert result.returncode == 2


def test_any_world_size_is_predicted_in_one_process():
    records = collect_records(
        "predict", RANKS, "kind=ddp,fsdp,tensor", "--ranks=64", "--gpu=h100", "--steps=3"
    )
    for record, weight_bytes in zip(
        records, (WEIGHT_BYTES, WEIGHT_BYTES // 64, WEIGHT_BYTES // 64), strict=True
    ):
        parts = record["attribution"]["parts"]
        assert (len(record["ranks"]), parts["optimizer"]) == (64, 2 * weight_bytes)
        assert [caveat["kind"] for caveat in record["caveats"]] == ["one rank"]


def test_a_script_for_torchrun(tmp_path):
    script = write_file(
        tmp_path / "train.py",
        """
        import torch
        import torch.distributed as dist

        device = "cuda" if torch.cuda.is_available() else "cpu"
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).to(device))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(6):
            optimizer.zero_grad()
            model(torch.ones(4, 512, device=device)).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
        """,
    )
    records = collect_records("measure", script, "--ranks=2") + collect_records(
        "predict", script, "--ranks=2", "--gpu=t4"
    )
    for record in records:
        assert (record["steps"], len(record["ranks"])) == (6, 2)
        assert record["attribution"]["parts"]["parameters"] == 4 * 512 * 513


def test_ranks_are_not_predicted_on_fake_tensors():
    [record] = collect_records("predict", RANKS, "kind=ddp", "--ranks=2", status=(2,))
    assert "only for a GPU" in record["reason"]


def test_a_group_of_one_process_needs_no_ranks(tmp_path):
    source = """
        import torch
        torch.distributed.init_process_group("nccl", "tcp://127.0.0.1:0", rank=0, world_size=1)
        model = torch.nn.Linear(1024, 1024, bias=False, device="cuda")
        model = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(3):
            model(torch.ones(1, 1024, device="cuda")).sum().backward()
    """
    [record] = collect_records("predict", write_file(tmp_path / "train.py", source), "--gpu=t4")
    assert record["cuda"]["fit"] == "fits"
    assert record["attribution"]["parts"]["parameters"] == 1024 * 1024 * 4
