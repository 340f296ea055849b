"""transformers renames, splits and stacks some models' tensors as it loads them. This follows it."""

from collections.abc import Collection, Iterable
from typing import Any

from transformers import conversion_mapping, core_model_loading

from thinmat._checkpoint.rewrite import Route


def routes_of(model: Any, keys: Iterable[str], names: Collection[str]) -> dict[str, Route]:
    """Where each of a checkpoint's keys goes among the model's `names`. Unused ones are left out."""
    steps: list[Any] = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in steps if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in steps if isinstance(each, core_model_loading.WeightConverter)]
    targets = {source: each.target_patterns for each in converters for source in each.source_patterns}
    among = model.base_model_prefix, dict.fromkeys(names, True)
    routes = {}
    for key in sorted(keys, key=core_model_loading.dot_natural_key):
        name, source = core_model_loading.rename_source_key(key, renamings, converters, *among)
        if name not in names:
            name, source = core_model_loading.rename_source_key(key, [], [], *among)
        if name in names and source is None:
            routes[key] = Route((name,))
        elif name in names and source is not None:
            routes[key] = Route(
                tuple(name.replace(targets[source][0], each) for each in targets[source]), True
            )
    return routes
