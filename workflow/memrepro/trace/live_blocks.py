"""The blocks that were live at one moment, and their attribution."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, get_args

from memrepro.schema.peak import OUTSIDE_MODULES, Attribution, Category, LineUsage, Subcategory
from memrepro.trace.blocks import Block, SavedTensor
from memrepro.trace.events import NO_MODULE, AllocationTracer
from memrepro.trace.subcategories import assign_subcategories

CATEGORIES: tuple[Category, ...] = get_args(Category)
MAX_ATTRIBUTED_LINES, MAX_FUNCTIONS_PER_LINE = 8, 3


class LiveSnapshot(NamedTuple):
    """The blocks and saved tensors that were live at one moment."""

    entries: list[Block | SavedTensor]
    failed_block: Block | None = None
    """The request that failed at that moment."""

    def _find_activations(self) -> dict[Block, dict[SavedTensor, int]]:
        """Return for each block the bytes that each of its saved tensors was the first to save."""
        extents: dict[Block, dict[tuple[int, int], SavedTensor]] = defaultdict(dict)
        saved_tensors = [entry for entry in self.entries if isinstance(entry, SavedTensor)]
        for saved in sorted(saved_tensors, key=lambda saved: saved.save_id):
            if saved.block.category == "other":
                extents[saved.block].setdefault(saved.extent, saved)
        activations: dict[Block, dict[SavedTensor, int]] = defaultdict(dict)
        for block in (entry for entry in self.entries if isinstance(entry, Block)):
            remaining_bytes = block.size
            # A saved batch that is a view of a dataset does not make the dataset an activation.
            for (_, size), saved in extents[block].items():
                activations[block][saved] = min(size, remaining_bytes)
                remaining_bytes -= min(size, remaining_bytes)
        return dict(activations)

    def sum_activations_by_module(self, names: dict[int, str]) -> dict[str, int]:
        sizes: Counter[int] = Counter()
        for bytes_by_saved_tensor in self._find_activations().values():
            for saved, size in bytes_by_saved_tensor.items():
                sizes[saved.module_id] += size
        sorted_sizes = sorted(sizes.items()) if names else []
        return {names.get(key, OUTSIDE_MODULES): size for key, size in sorted_sizes if size}

    def get_module_ids(self) -> set[int]:
        return {entry.module_id for entry in self.entries} - {NO_MODULE}

    def compute_attribution(
        self,
        tracer: AllocationTracer,
        names: dict[int, str],
        is_unused: Callable[[SavedTensor], bool],
    ) -> Attribution:
        blocks = [entry for entry in self.entries if isinstance(entry, Block)]
        activations = self._find_activations()
        subcategories = assign_subcategories(blocks, activations, self.failed_block, tracer)
        module_sizes: dict[int, Counter[Category]] = defaultdict(Counter)
        subcategory_sizes: dict[Subcategory | None, Counter[Category]] = defaultdict(Counter)
        unused_bytes = uncheckpointed_bytes = 0
        for block in blocks:
            remaining_bytes, sizes = block.size, subcategory_sizes[subcategories.get(block)]
            for saved, size in activations.get(block, {}).items():
                module_sizes[saved.module_id]["activations"] += size
                sizes["activations"] += size
                remaining_bytes -= size
                if is_unused(saved):
                    unused_bytes += size
                elif saved.span.ignores_checkpointing:
                    uncheckpointed_bytes += size
            module_sizes[block.module_id][block.category] += remaining_bytes
            sizes[block.category] += remaining_bytes
        totals = sum(module_sizes.values(), Counter[Category]())
        return Attribution(
            parts={category: totals[category] for category in CATEGORIES},
            lines=_list_largest_lines(blocks, tracer),
            subcategories={
                subcategory: _drop_empty_categories(subcategory_sizes[subcategory])
                for subcategory in get_args(Subcategory)
                if subcategory in subcategory_sizes
            },
            unused_graph_bytes=unused_bytes,
            uncheckpointed_bytes=uncheckpointed_bytes,
            modules={
                names.get(module_id, OUTSIDE_MODULES): _drop_empty_categories(sizes)
                for module_id, sizes in sorted(module_sizes.items())
                if names and sizes.total()
            },
        )


def _drop_empty_categories(sizes: Counter[Category]) -> dict[Category, int]:
    return {category: sizes[category] for category in CATEGORIES if sizes[category]}


def sum_by_line(blocks: Iterable[Block], tracer: AllocationTracer) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for block in blocks:
        sizes[block.resolve_line(tracer)] += block.size
    return sizes


def _list_largest_lines(blocks: list[Block], tracer: AllocationTracer) -> list[LineUsage]:
    sizes: dict[str, Counter[str | None]] = defaultdict(Counter)
    for block in blocks:
        function = None if block.category == "workspace" else block.resolve_origin(tracer).function
        sizes[block.resolve_line(tracer)][function] += block.size
    usages = []
    for line in sorted(sizes, key=lambda line: (-sizes[line].total(), line))[:MAX_ATTRIBUTED_LINES]:
        functions = [(name, size) for name, size in sizes[line].most_common() if name]
        largest = dict(functions[:MAX_FUNCTIONS_PER_LINE])
        usages.append(LineUsage(where=line, bytes=sizes[line].total(), functions=largest))
    return usages
