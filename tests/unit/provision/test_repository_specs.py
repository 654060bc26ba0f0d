import pytest
from support import write_file

from memrepro.errors import UserError
from memrepro.provision.repository_specs import write_repository_spec


def convert_files(tmp_path, *names):
    write_file(tmp_path / "envs/image.in", "numpy")
    for _ in range(2):
        write_repository_spec(tmp_path / "envs", [tmp_path / name for name in names])
    assert (tmp_path / "envs/image.in").read_text() == "numpy\n-r repository.in\n"
    return (tmp_path / "envs/repository.in").read_text().splitlines()[1:]


def test_requirements_are_copied_except_the_pins_that_the_image_sets(tmp_path):
    write_file(tmp_path / "pyproject.toml", 'project.dependencies = ["einops>=0.7", "Torch==2.1"]')
    write_file(
        tmp_path / "more/base.txt", "-r ../requirements.txt\ntimm[extra]; os_name == 'posix'"
    )
    write_file(
        tmp_path / "requirements.txt",
        """
        --extra-index-url https://example.org/simple
        -e .
        -r more/base.txt
        einops>=0.7  # repeated
        torchvision==0.16.0 \\
            --hash=sha256:00
        nvidia-cublas-cu11==11.10
        nvidia-cutlass-dsl
        triton==2.1
        """,
    )
    assert convert_files(tmp_path, "pyproject.toml", "requirements.txt") == [
        "einops>=0.7",
        "Torch",
        'timm[extra]; os_name == "posix"',
        "torchvision",
        "nvidia-cutlass-dsl",
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("pyproject.toml", "[tool.poetry.dependencies]", "no list `project.dependencies`"),
        ("pyproject.toml", "[project", "Cannot parse"),
        ("requirements.txt", "net @ git+https://example.org/net", "not a package on an index"),
        ("requirements.txt", "-e ../sibling", "not a package on an index"),
    ],
)
def test_what_cannot_be_locked_is_named(tmp_path, name, text, message):
    write_file(tmp_path / name, text)
    with pytest.raises(UserError, match=message):
        convert_files(tmp_path, name)
