"""`daybreak rollout`: try a revision on a share of the traffic, then promote it or roll it back."""
