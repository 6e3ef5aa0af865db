"""The real launchers need root, so scripts/test-cluster runs this file."""

import re
import subprocess
import sys

import pytest

from support import ROOT, programs_of_the_docs

LAUNCHERS = {
    "hydra": "isolated mpiexec.hydra",
    "mpirun": "isolated mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo",
    "srun with pmi2": "with-slurm srun --overcommit --mpi=pmi2",
    "srun with pmix": "with-slurm srun --overcommit --mpi=pmix",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_first_program_of_the_docs(launcher):
    place, *words = LAUNCHERS[launcher].split()
    command = [ROOT / "scripts" / place, *words, "-n", "3", sys.executable, "-c", programs_of_the_docs()[0]]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=100).stdout
    # Not every launcher keeps the lines of its ranks apart.
    assert sorted(re.findall(r"rank \d has \S+ from rank \d", output)) == [
        f"rank {rank} has {(rank - 1) % 3}.0 from rank {(rank - 1) % 3}" for rank in range(3)
    ]
