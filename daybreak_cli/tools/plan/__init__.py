"""`daybreak plan`: predictions of a model's memory and speed, and of the cluster that it needs."""
