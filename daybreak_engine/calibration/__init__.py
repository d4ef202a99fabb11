"""`daybreak quantize`: the model's own forward pass, run once and layer by layer over all the text.

Its backends keep no matrix. They read each one when an operator asks for it, and round it there and then.
"""
