from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from memrepro.analysis.modules import group_modules, sum_groups

NAMES = st.lists(st.sampled_from(["0", "1", "2", "a", "b", "c"]), max_size=4).map(".".join)
SIZES = st.dictionaries(st.sampled_from(["parameters", "activations"]), st.integers(0, 99))


@given(st.dictionaries(NAMES, SIZES), st.integers(2, 8))
def test_grouping_preserves_the_total_and_respects_max_groups(modules, max_groups):
    groups = sum_groups(modules, group_modules(modules, max_groups))
    assert len(groups) <= max_groups
    assert sum(groups.values(), Counter()) == sum(map(Counter, modules.values()), Counter())


def test_the_blocks_of_a_deep_model_are_merged_and_those_of_a_shallow_one_are_not():
    def group_transformer(blocks):
        block_sizes = {"mlp.up": 4, "mlp.down": 4, "attention": 3}
        names = {
            f"blocks.{n}.{name}": size for n in range(blocks) for name, size in block_sizes.items()
        }
        modules = {name: {"parameters": size} for name, size in (names | {"head": 1}).items()}
        groups = sum_groups(modules, group_modules(modules, 5))
        return {name: sizes.total() for name, sizes in groups.items()}

    assert group_transformer(30) == {
        "blocks.*.mlp.up": 120,
        "blocks.*.mlp.down": 120,
        "blocks.*.attention": 90,
        "head": 1,
    }
    assert group_transformer(4) == {f"blocks.{n}": 11 for n in range(4)} | {"head": 1}
