"""The table of pointwise operations. A formula's variables are the operator's own argument names.

The in-place, ``out=`` and ``_foreach_`` forms of an operator share its formula.
"""

_SOFTPLUS_SLOPE = "where(self * beta > threshold, grad_output, grad_output * sigmoid(self * beta))"
_NAN_TO_NUM = "where(self != self, nan, where(self == inf, posinf, where(self == -inf, neginf, self)))"

FOR_ANY_DTYPE = {
    "add": "self + alpha * other",
    "sub": "self - alpha * other",
    "rsub": "other - alpha * self",
    "mul": "self * other",
    "neg": "-self",
    "abs": "abs(self)",
    "sign": "sign(self)",
    "sgn": "sign(self)",
    "addcmul": "self + value * tensor1 * tensor2",
    "maximum": "maximum(self, other)",
    "minimum": "minimum(self, other)",
    "clamp": "minimum(maximum(self, min), max)",
    "clamp_min": "maximum(self, min)",
    "clamp_max": "minimum(self, max)",
    "hardtanh": "minimum(maximum(self, min_val), max_val)",
    "relu": "maximum(self, 0)",
    "where": "where(condition, self, other)",
    "eq": "self == other",
    "ne": "self != other",
    "lt": "self < other",
    "le": "self <= other",
    "gt": "self > other",
    "ge": "self >= other",
    "isnan": "self != self",
    "logical_not": "self == 0",
    "logical_and": "(self != 0) & (other != 0)",
    "logical_or": "(self != 0) | (other != 0)",
    "logical_xor": "(self != 0) ^ (other != 0)",
    "bitwise_and": "self & other",
    "bitwise_or": "self | other",
    "bitwise_xor": "self ^ other",
    "bitwise_not": "~self",
}

FOR_FLOATS = {
    "div": "self / other",
    "reciprocal": "1 / self",
    "addcdiv": "self + value * tensor1 / tensor2",
    "lerp": "where(abs(weight) < 0.5, self + weight * (end - self), end - (end - self) * (1 - weight))",
    "pow": "pow(self, exponent)",
    "sqrt": "sqrt(self)",
    "rsqrt": "1 / sqrt(self)",
    "exp": "exp(self)",
    "expm1": "expm1(self)",
    "log": "log(self)",
    "log1p": "log1p(self)",
    "xlogy": "where((self == 0) & (other == other), 0, self * log(other))",
    "logaddexp": "maximum(self, other) + log1p(exp(where(self == other, 0, -abs(self - other))))",
    "sin": "sin(self)",
    "cos": "cos(self)",
    "atan2": "atan2(self, other)",
    "erf": "erf(self)",
    "atanh": "(log1p(self) - log1p(-self)) / 2",
    "floor": "floor(self)",
    "ceil": "ceil(self)",
    "trunc": "trunc(self)",
    "round": "rint(self)",
    "isinf": "abs(self) == inf",
    "isneginf": "self == -inf",
    "isposinf": "self == inf",
    "nan_to_num": _NAN_TO_NUM,
    "tanh": "tanh(self)",
    "tanh_backward": "grad_output * (1 - output * output)",
    "sigmoid": "sigmoid(self)",
    "sigmoid_backward": "grad_output * (1 - output) * output",
    "threshold_backward": "where(self <= threshold, 0, grad_output)",
    "hardtanh_backward": "where((self <= min_val) | (self >= max_val), 0, grad_output)",
    "leaky_relu": "where(self > 0, self, self * negative_slope)",
    "leaky_relu_backward": "where(self > 0, grad_output, grad_output * negative_slope)",
    "elu": "where(self > 0, self * scale, expm1(self * input_scale) * alpha * scale)",
    "silu": "self / (1 + exp(-self))",
    "silu_backward": "grad_output * sigmoid(self) * (1 + self * (1 - sigmoid(self)))",
    "softplus": "where(self * beta > threshold, self, log1p(exp(self * beta)) / beta)",
    "softplus_backward": _SOFTPLUS_SLOPE,
    "log_sigmoid_backward": "grad_output * sigmoid(-self)",
}

POWERS = {
    0.5: "sqrt(self)",
    1: "self",
    2: "self * self",
    3: "self * self * self",
    -0.5: "1 / sqrt(self)",
    -1: "1 / self",
    -2: "1 / (self * self)",
}

ELU_SLOPES = {  # by whether the backward pass was given the result
    False: "grad_output * where(x <= 0, input_scale * alpha * scale * exp(x * input_scale), scale)",
    True: "grad_output * where(x <= 0, input_scale * (x + alpha * scale), scale)",
}

LOSSES = {  # of the difference d, each with its slope
    "mse_loss": ("d * d", "2 * d"),
    "smooth_l1_loss": (
        "where(abs(d) < beta, 0.5 * d * d / beta, abs(d) - 0.5 * beta)",
        "where(d <= -beta, -1, where(d >= beta, 1, d / beta))",
    ),
    "huber_loss": (
        "where(abs(d) < delta, 0.5 * d * d, delta * (abs(d) - 0.5 * delta))",
        "minimum(maximum(d, -delta), delta)",
    ),
}
