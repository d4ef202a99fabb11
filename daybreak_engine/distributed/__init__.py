"""One worker as many ranks: how a model is shared out, and the processes that hold the shares."""
