version: v2
inputs:
  - proto_file: ../../protos/daybreak/v1/inference.proto
plugins:
  - local: protoc-gen-es
    out: generated
    opt: target=js
