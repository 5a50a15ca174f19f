"""Selects the part of a custom class's modules that can affect the class, without running them.

A module-level definition, import or assignment is used if used code mentions its name, as a variable, an attribute or
a string. Every other statement is used, because it runs on import. Where this analysis is unsure, it selects more.
"""

import ast
from collections.abc import Iterator, Mapping

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Code that mentions one of these may reach a definition without naming it.
_DYNAMIC_FUNCTIONS = {"globals", "locals", "vars", "eval", "exec", "getattr", "dir"}
_DYNAMIC_NAMES = {"__dict__", "__subclasses__", "__init_subclass__", "metaclass", "getmembers", "attrgetter"}


def select_used_code(sources: Mapping[str, str], class_name: str) -> dict[str, list[str]]:
    """Map each module of `sources` that has statements which `class_name` uses to those, without docstrings."""
    statements = [(module, node) for module, source in sources.items() for node in _parse_statements(source)]
    defined = {name for _, node in statements if not _is_import(node) for name in _get_bound_names(node)}
    used_names, unused = {class_name}, dict(enumerate(node for _, node in statements))
    while reached := [index for index, node in unused.items() if _is_statement_used(node, used_names, defined)]:
        for index in reached:
            node = unused.pop(index)
            used_names.update(_iter_mentioned_names(node))
            if _uses_dynamic_name_lookup(node):
                used_names.update(name for other in unused.values() for name in _get_bound_names(other))
    selected: dict[str, list[str]] = {}
    for index, (module, node) in enumerate(statements):
        if index not in unused:
            selected.setdefault(module, []).append(ast.unparse(node))
    return selected


def _parse_statements(source: str) -> Iterator[ast.stmt]:
    """The module's statements without docstrings and the `__main__` block. An import is split into one per name."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)):
            node.body = [child for child in node.body if not _is_noop_statement(child)]
    for statement in tree.body:
        if isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names)
        elif isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from statement.orelse
        else:
            yield statement


def _is_noop_statement(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _get_bound_names(node: ast.stmt) -> set[str]:
    """The names that the statement binds, if that is its only effect; otherwise an empty set."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names} - {"*"}
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = [target.id for target in targets if isinstance(target, ast.Name)]
        if len(names) == len(targets) and not any(isinstance(child, ast.Call) for child in ast.walk(node)):
            return {*names}
    return set()


def _is_statement_used(node: ast.stmt, used_names: set[str], defined_names: set[str]) -> bool:
    """A custom decorator, which is one in `defined_names`, may add the definition to a registry."""
    decorators = node.decorator_list if isinstance(node, _DEFINITIONS) else []
    is_registered = any(defined_names.intersection(_iter_mentioned_names(decorator)) for decorator in decorators)
    bound_names = _get_bound_names(node)
    return is_registered or not bound_names or not bound_names.isdisjoint(used_names)


def _iter_mentioned_names(root: ast.AST) -> Iterator[str]:
    """Every identifier and string in the syntax tree, and the parts of those that are dotted or `module:Class`."""
    for node in ast.walk(root):
        for _, value in ast.iter_fields(node):
            if isinstance(value, str):
                yield from value.replace(":", ".").split(".")


def _uses_dynamic_name_lookup(root: ast.stmt) -> bool:
    variables = {node.id for node in ast.walk(root) if isinstance(node, ast.Name)}
    return bool(variables & _DYNAMIC_FUNCTIONS or _DYNAMIC_NAMES.intersection(_iter_mentioned_names(root)))
