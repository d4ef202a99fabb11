"""Tracks the models and revisions that the gateway serves, and moves traffic between revisions.

A revision is one named version of a model. The stable revision gets the model's traffic, and a rollout tries
a new revision, the canary, on a fraction of that traffic.

`catalog` keeps a `revision.Revision` for each revision that has workers, and `bundles` downloads its
tokenizer and configuration from a worker. Outside a rollout, a request needs nothing else from this package.

`rollouts` changes a model's traffic split for `daybreak rollout`, and `traffic` applies the split to
requests, with `conversations` for sticky sessions and `canary_stats` for the comparison. `promotions` makes
the result outlast a restart, through `promotion_stores`, `config_map` and `chart_revisions`.
"""
