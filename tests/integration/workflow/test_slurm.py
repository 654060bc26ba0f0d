"""The Slurm profile, against a real one-node Slurm in its own namespaces."""

import os
import shutil

import pytest
from support import Project, write_file

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ["slurmctld", "munged", "ip"])),
    reason="needs root, and Debian's slurm-wlm, munge and iproute2",
)
SLURM_CONF = """
    ClusterName=test
    SlurmctldHost=localhost(127.0.0.1)
    SlurmUser=root
    CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    SelectType=select/cons_tres
    SelectTypeParameters=CR_CPU_Memory
    SlurmdParameters=config_overrides
    MpiDefault=none
    StateSaveLocation=/run/state
    SlurmdSpoolDir=/run/spool
    NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=64000
    PartitionName=main Nodes=localhost Default=YES MaxTime=INFINITE State=UP
"""
# The daemons end with this script, which is the first process of its PID namespace. Snakemake alone
# sees another CPU, as on a login node.
CLUSTER_SCRIPT = """
    set -e
    here=$(dirname "$0")
    hostname localhost
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo
    mount -t tmpfs -o mode=755 none /run
    mkdir /run/munge /run/state /run/spool
    mount --bind "$here/etc" /etc/slurm
    mungekey --create --keyfile /run/munge/key
    munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
    slurmctld -D &>/dev/null &
    slurmd -D &>/dev/null &
    for _ in $(seq 10); do [ "$(sinfo -h -o %T)" = idle ] && break; sleep 1; done
    for run in first idle; do
        unshare -m sh -c 'mount --bind "$0/cpuinfo" /proc/cpuinfo && exec "$@"' "$here" "$@"
    done
    scontrol show jobs
"""


def test_slurm_gives_the_bytes_of_a_local_run_and_describes_the_node(project, tmp_path):
    write_file(tmp_path / "etc/slurm.conf", SLURM_CONF)
    write_file(tmp_path / "cpuinfo", "cpu family: 1\nmodel: 2\nmodel name: Login CPU\n")
    script = write_file(tmp_path / "cluster.sh", CLUSTER_SCRIPT)
    namespaces = [
        "unshare",
        "--net",
        "--uts",
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    block = {"workload": "w/block.py", "params": {"a": [1, 2]}}
    project.configure({"block": block}, memory_limit="1GiB", timeout=120)
    result = Project(project.root, (*namespaces, "bash", script)).run(
        *["--profile", "profiles/slurm", "--slurm-status-command", "squeue", "--slurm-no-account"],
        *["--slurm-init-seconds-before-status-checks", "2", "--seconds-between-status-checks", "2"],
        *["--config", "run=cluster"],
    )
    assert result.counts == (2, 0)
    assert "measured 0, reused 2" in result.output
    assert result.output.count("JobState=") == result.output.count("JobState=COMPLETED") == 2
    assert result.output.count("TimeLimit=00:07:00") == result.output.count("MinMemoryNode=3G") == 2
    cluster = project.root / "results/cluster"
    assert "Login" not in project.read_records(cluster)["block/a=1"]["environment"]["cpu"]
    assert project.run("measure").counts == (0, 2)  # the keys are the node's
    assert project.run("measure", "--config", "fresh=all").counts == (2, 0)
    assert project.read_exact_fields() == project.read_exact_fields(cluster)


def test_cluster_run_needs_an_explicit_device_and_requests_a_gpu(project):
    project.configure({"e": {"workload": "workloads/example.py"}}, device="auto")
    assert "Set device" in project.run("--profile", "profiles/slurm", "-n", ok=False).output
    assert "gpu=1" in project.run("--profile", "profiles/slurm", "-n", "-C", "device=cuda").output
