"""The heavy operations, which XLA is not left to partition by itself, and their kernels.

heavy.py        `HeavyOperation`: what the lowering and the planner ask of such an operation
table.py        A table of kernels, and the choice among them
halos.py        Convolution, with an exchange of borders when space is split
lookups.py      An embedding's rows, read where the table is stored
experts/        Grouped products, and their table of kernels
attention.py    Attention, and its table of kernels
kernel.py       `Kernel`: what is asked of an attention kernel
plain.py, blockwise.py, splash.py, cudnn/, triton/     One kernel each
balancing.py    The swap of queries that evens out a causal mask between devices
operands.py     Named arrays, rearranged as fused kernels take them
"""
