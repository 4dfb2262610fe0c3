"""The families of Paddle's kernels, by name. Workers import this too."""

import re

# The kernels that others rest on, each before those that rest on it.
OF_VIEWS = ("contiguous", "strided_copy")
HELPERS = ("contiguous", "fill", "strided_copy", "assign", "full", "cast")
# In eager mode Paddle makes a view in place of these kernels and their gradients, yet its log names them.
VIEWS = ("diagonal", "flatten", "reshape", "slice", "squeeze", "strided_slice", "transpose", "unbind", "unsqueeze")
# These run wherever the tensors are, whether or not the model does.
BOOKKEEPING = re.compile(
    r"(cast|full.*|fill.*|assign.*|memcpy.*|empty.*|scale|shape.*|data|feed|fetch|shadow_.*|share_.*|contiguous|"
    r"strided_copy|(reshape|flatten|squeeze|unsqueeze|view).*|check_finite_and_unscale|update_loss_scaling|bitwise_or|"
    r"(merged_)?(sgd|momentum|adam.?|adamax|adagrad|adadelta|rmsprop|lamb|[nr]adam|asgd|rprop))_?(_grad)?"
)

# Matrix products and convolutions.
PRODUCTS = re.compile(
    r"matmul|gemm|conv[123]d|deformable_conv|(?<!quantize_)linear(?!_interp)|^(fc|mv|dot|einsum|(b|b?add)?b?mm)(_grad)?$"
)
# The kernels that do most of a model's work: products, and those that are made of them.
HEAVY = re.compile(rf"{PRODUCTS.pattern}|rnn|attention|attn")
SUMS = re.compile(r"^(sum|mean|add_n|cumsum)|pool|linear_interp")  # like products, they may cancel
STATISTICS = re.compile(r"norm|softmax|entropy|logsumexp|rnn|attention|attn")  # sums that do not cancel
LOGARITHMS = re.compile(r"entropy|log_softmax|logsumexp|softplus|logsigmoid")  # of a sum near 1
OF_EXPONENTIALS = re.compile(r"softmax|sumexp|attention|attn")
OF_VARIANCES = re.compile(r"(batch|layer|group|instance)_norm|^(var|variance|std)(_grad)?$")
OF_WHOLE_ROWS = re.compile(r"softmax|margin_cross_entropy|(layer|instance)_norm|argsort")  # they compare a row's values

DRAWING = re.compile(r"(truncated_)?gaussian|uniform|bernoulli|rand")  # they do nothing else
RANDOM = re.compile(rf"{DRAWING.pattern}|multinomial|poisson|binomial|exponential|gumbel|rrelu|dirichlet")
USING_GENERATOR = re.compile(rf"{RANDOM.pattern}|dropout|rnn")

# Not kernels, but the entries of a plug-in's runtime, as Paddle's device_ext.h names them.
ENTRIES = re.compile(r"(async_)?memory_copy_|device_memory_|xccl_|\w+_(stream|event|device)$")
