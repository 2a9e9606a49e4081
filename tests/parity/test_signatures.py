"""A shared name takes its positional arguments in TorchRL's order, and has its defaults."""

import inspect

import rollick

PACKAGES = [
    "data",
    "envs",
    "modules",
    "objectives",
    "objectives.value",
    "objectives.value.functional",
    "collectors",
]
DELIBERATE = {("VecNorm", "decay")}


def parameters(lib, wanted):
    import importlib

    found = {}
    for package, names in wanted.items():
        module = importlib.import_module(f"{lib.__name__}.{package}")
        for name in set(names) - {"TensorSpec"}:  # which is abstract
            if callable(value := getattr(module, name, None)):
                signature = inspect.signature(value.__init__ if isinstance(value, type) else value)
                found[name] = [
                    (
                        each.name,
                        each.kind.name,
                        each.default if type(each.default) in (bool, int, float, str) else None,
                    )
                    for each in signature.parameters.values()
                ]
    return found


def test_order_and_defaults(oracle):
    wanted = {package: __import__(f"rollick.{package}", fromlist=["_"]).__all__ for package in PACKAGES}
    ours, theirs, differences = parameters(rollick, wanted), oracle(parameters, wanted), []
    for name in theirs.keys() & ours.keys():
        orders = [
            [each for each, kind, _ in side[name] if kind == "POSITIONAL_OR_KEYWORD"]
            for side in (ours, theirs)
        ]
        differences += [(name, *pair) for pair in zip(*orders, strict=False) if pair[0] != pair[1]]
        defaults = {each: default for each, _, default in theirs[name]}
        for each, _, default in ours[name]:
            if (
                None not in (default, defaults.get(each))
                and default != defaults[each]
                and (name, each) not in DELIBERATE
            ):
                differences.append((name, each, default, defaults[each]))
    assert len(theirs) > 100 and not differences
