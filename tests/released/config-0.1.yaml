# Every key of release 0.1.
model: org/target
revision: 0123456
served-model-name: "Café: small"
chat-template: |
  {% for message in messages %}
  {{ message.content }}
  {% endfor %}
generation-config: none
tool-call-parser: hermes
reasoning-parser: qwen3
dtype: bfloat16
load-format: dummy
max-model-len: 4096

drafter: org/drafter
draft_tokens: auto
verifier: match
draft-placement: remote
draft-tensor-parallel-size: 2
draft-device: cpu
draft-cpu-threads: 4
draft-accelerator-type: ~

device: cuda
max-num-seqs: 64
max-num-batched-tokens: 1024
kv-cache-tokens: 65536
gpu-memory-utilization: 0.85
enable-prefix-caching: no
enforce-eager: true
cpu-threads: null

tensor-parallel-size: 2
replicas: 3  # one for each node
accelerator-type: H100
ray-address: auto
placement-timeout: 60
stall-timeout: 2.5
recovery-timeout: 90
shutdown-timeout: 0

host: "::"
port: 8080
grpc-port: 9090
api-key: 0123
ssl-certfile: tls/chain.pem
ssl-keyfile: tls/key.pem
ssl-ca-certs: tls/clients.pem
allowed-origins:
  - https://a.example
  - https://b.example
max-queued-sequences: 128
max-request-bytes: 1048576
stalled-reader-timeout: 15
log-level: warning
