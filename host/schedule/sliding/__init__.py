"""Convolutions and pools, whose windows the core reads where they lie.

A bundle spells them out as padding, windows and a product, or as slices and maxima. That defines
their results, and any core can run it by copying. These modules are the faster way:

    known_shapes   works out the sizes that no input changes
    patterns       recognises a convolution or a pool, as a `kernels.Sliding`
    stand_ins      writes as such what a core without the vector unit could not otherwise do
    choice         tries those two on each node, for one core
    kernels        cuts its weights into bands, each of which reads only some channels
    operands       sizes it for one shape of input
    geometry       says which pixels, its *patch*, a block of results needs
    patches        writes the instructions that load a patch and slide over it
"""
