"""No two files import each other, not even inside a function. `import-linter` checks only the packages' layers."""

import grimp


def test_no_two_files_import_each_other():
    graph = grimp.build_graph("sparsa", cache_dir=None)
    imports = {(module, other) for module in graph.modules for other in graph.find_modules_directly_imported_by(module)}
    assert imports and not {(one, other) for one, other in imports if one < other and (other, one) in imports}
