"""The shape of the source: no import circles, small folders, and one home for each dependency's private names."""

import re
from pathlib import Path

import grimp
import pytest

import rollick

SOURCE = Path(rollick.__file__).parent


def test_the_only_import_circle_is_the_one_that_append_transform_needs():
    # grimp also counts the imports inside functions.
    graph = grimp.build_graph("rollick", exclude_type_checking_imports=True, cache_dir=None)
    graph.remove_import(importer="rollick.envs.base", imported="rollick.envs.transforms.env")
    circles = {
        " -> ".join([module, *way_back])
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if (way_back := graph.find_shortest_chain(imported, module))
    }
    assert not circles, "\n".join(sorted(circles, key=len)[:20])


@pytest.mark.parametrize("folder", ["_core", "envs", "objectives", "training"])
def test_a_folder_holds_a_dozen_loose_files_at_most(folder):
    assert len(list((SOURCE / folder).glob("*.py"))) <= 12


def test_tensordicts_private_names_are_used_in_one_file():
    private = re.compile(
        r"(?<!self)\._(tensordict|non_tensordict|new_unsafe|td_dim_names|batch_size|is_locked|[gs]et_str|dist_sample)\b"
        r"|from tensordict\S*(\._| import .*\b_)"
    )
    users = [
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        if private.search(path.read_text("utf-8"))
    ]
    assert users == ["_core/compat/tensordict.py"]


def test_a_modules_private_tables_are_read_only_in_compat():
    private = re.compile(r'[."]_(modules|parameters|buffers|forward_hooks|forward_pre_hooks)\b')
    users = [
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        # A recording has buffers of its own.
        if not {"_capture", "compat"} & set(path.relative_to(SOURCE).parts)
        and private.search(path.read_text("utf-8"))
    ]
    assert not users
