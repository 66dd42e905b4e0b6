version: v2
clean: true
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: radixmesh.example/gen
inputs:
  - directory: ../../protos
    paths: [../../protos/radixmesh/v1]
plugins:
  - local: protoc-gen-go
    out: gen
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: gen
    opt: paths=source_relative
