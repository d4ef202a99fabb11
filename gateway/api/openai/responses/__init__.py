"""Implements OpenAI's Responses API, without stored responses or conversations.

`bodies` parses requests, `schemas` declares the reply, and `replies` builds the reply and its events.
"""
