"""The scheduler: from a graph, a core and an input shape to a memory image and a program.

`recipes` says how the core does each operator. The other modules are steps, in this order:

    segments       cuts the graph where the host must act
    constants      lays out the weights
    lower          turns each node into an `operation` on matrices, whose `views` cost nothing.
                   It adds them to a `listing`, with the help of `moves` and `products`.
    placement      decides where each buffer lives, the `residual` stream first. For that it has
                   `stages` group the operations, `draft` and `reuse` find each stage's tiles, and
                   `tiling` size its blocks by their `effort`.
    emit           writes `instructions` and `transfers`, for tiles that `staggering` has placed
    forwarding     takes out trips through memory between stages. `head_start` and `opening` then
                   let a stage's first product start earlier.
    order          overlaps them, as far as their `dependences` allow
    program        runs these steps for one segment, and `planning` for a whole graph

`sliding` adds convolutions and pools to these steps, and `attention`, `masks`, `queries` and
`transposing` add attention. `timing` is the table of what each instruction uses, from which stages
and blocks are chosen. `replay` plays the same table on a model of the core, which orders the
program and estimates it.
"""

from .planning import Estimate, Plan, estimate, lay_out, plan

__all__ = ["Estimate", "Plan", "estimate", "lay_out", "plan"]
