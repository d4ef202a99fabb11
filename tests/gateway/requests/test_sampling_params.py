"""Checks that the protos, the client and the APIs agree with the declaration of the sampling parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import get_args, get_origin

import pytest
from google.protobuf.descriptor import FieldDescriptor

import daybreak
from daybreak.v1.inference_pb2 import GenerateRequest
from daybreak.v1.sequence_pb2 import Sampling
from daybreak_core.architectures.generation import SAMPLING_KEYS, GenerationDefaults
from daybreak_core.errors import RequestError
from daybreak_core.sampling_params import PARAMETERS, LogitBias, SamplingParams
from daybreak_engine.worker.messages import WorkerConstraints, _read_sampling
from gateway.api.grpc.messages import read_request
from gateway.api.openai.completions.bodies import CompletionBody
from gateway.requests.request import check_request, resolve_sampling

PROTO_TYPES = {
    FieldDescriptor.TYPE_INT32: int,
    FieldDescriptor.TYPE_INT64: int,
    FieldDescriptor.TYPE_DOUBLE: float,
    FieldDescriptor.TYPE_BOOL: bool,
}
NO_DEFAULTS = GenerationDefaults({}, frozenset())


def plain_type(annotation):
    """Reduce an annotation to what a proto can express: a scalar, a list of scalars or a dict of them."""
    arguments = get_args(annotation)
    if get_origin(annotation) in (frozenset, Sequence):
        return list[arguments]
    if get_origin(annotation) is Mapping:
        return dict[arguments]
    return arguments[0] if arguments else annotation


def proto_type(field):
    if field.message_type:
        return dict[tuple(map(proto_type, field.message_type.fields))]
    return list[(PROTO_TYPES[field.type],)] if field.is_repeated else PROTO_TYPES[field.type]


def in_the_engine(request, defaults=NO_DEFAULTS):
    """Return the parameters that a worker would read for a request, apart from `max_tokens`."""
    check_request(request, vocab_size=10)
    message = resolve_sampling(request, defaults)
    constraints = WorkerConstraints(LogitBias.of(message.logit_bias), frozenset(message.stop_token_ids))
    return _read_sampling(message, constraints)


def over_grpc(**values):
    return read_request(GenerateRequest(prompt="a", **values))


def over_rest(**values):
    if "prompt_logprobs" in values:
        values = {"logprobs": values["prompt_logprobs"], "echo": True}
    if "logit_bias" in values:
        values = {"logit_bias": {str(key): bias for key, bias in values["logit_bias"].items()}}
    return CompletionBody.model_validate({"prompt": "a", **values}).to_request()


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_protos_and_the_client_have_each_parameter_with_its_type(name):
    public, internal = (message.DESCRIPTOR.fields_by_name[name] for message in (GenerateRequest, Sampling))
    declared = plain_type(PARAMETERS[name].type)
    assert proto_type(public) == proto_type(internal) == declared
    assert plain_type(daybreak.Options.__annotations__[name]) == declared
    assert public.is_repeated or public.has_presence  # Otherwise 0 would be read as the default.
    assert internal.has_presence == (type(None) in get_args(PARAMETERS[name].type))


def test_the_internal_proto_has_no_undeclared_parameter():
    # The other fields set up structured output and the reasoning budget, which are not the sampler's work.
    others = {each.name for each in Sampling.DESCRIPTOR.fields if each.message_type and not each.is_repeated}
    names = set(Sampling.DESCRIPTOR.fields_by_name) - others - {"grammar"}
    assert len(others) == 1 and names == {each.name for each in fields(SamplingParams)}


@pytest.mark.parametrize("read", [over_grpc, over_rest])
@pytest.mark.parametrize("name", [name for name in PARAMETERS if name != "max_tokens"])
def test_each_parameter_reaches_the_engine(read, name):
    collections = {"logit_bias": {3: 1.5}, "stop_token_ids": [3]}
    value = collections.get(name) or PARAMETERS[name].valid_range[1]
    if value == PARAMETERS[name].request_default:
        value /= 2
    arrived = getattr(in_the_engine(read(**{name: value})), name)
    assert type(value)(arrived) == value


@pytest.mark.parametrize("name", [name for name, each in PARAMETERS.items() if each.valid_range])
def test_a_value_outside_the_declared_range_is_rejected(name):
    low, high = PARAMETERS[name].valid_range
    for value in (low - 1, high + 1):
        with pytest.raises(RequestError, match=f"logprobs|`{name}`") as caught:
            in_the_engine(over_rest(**{name: {3: value} if name == "logit_bias" else value}))
        assert f"Give a value from {low} to {high}." in str(caught.value)


@pytest.mark.parametrize("read", [over_grpc, over_rest])
def test_defaults_come_from_the_model_and_then_from_the_declaration(read):
    assert set(SAMPLING_KEYS) == {name for name, each in PARAMETERS.items() if each.model_sets_default}
    assert in_the_engine(read(seed=1)) == SamplingParams(0, temperature=1, seed=1)
    model = GenerationDefaults({"temperature": 0.5, "top_k": 7}, frozenset({2}))
    expected = SamplingParams(0, temperature=0.5, seed=1, stop_token_ids=frozenset({2}))
    assert in_the_engine(read(seed=1, top_k=-1), model) == expected
