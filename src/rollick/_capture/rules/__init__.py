"""How each aten operation becomes steps. An operation without a rule is called in torch.

A rule takes the builder, the operation's arguments by name, and its outputs. It raises `Unsupported` for a
case that it does not cover. Torch has run the operation once already, so the arguments are valid.
"""

from rollick._capture.rules import adam, indexing, pointwise, products, random, reductions
from rollick._capture.rules.table import Rule

RULES: dict[str, Rule] = {
    **pointwise.RULES,
    **reductions.RULES,
    **products.RULES,
    **indexing.RULES,
    **adam.RULES,
    **random.RULES,
}
