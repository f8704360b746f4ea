# serve run deploy/serve.yaml
# OpenAI HTTP on port 8000 and gRPC on 9000, on every interface. See docs/deployment.md.

applications:
  - name: samedraw
    import_path: samedraw.cluster.serve:build_app
    args:  # the flags of `samedraw serve`
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
      device: cpu
    deployments:
      - name: Gateway
        # A replica takes all of a node's cores, unless cpu-threads says less.
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 32

http_options:
  host: 0.0.0.0  # HAProxy reaches replicas at their node's address
  port: 8000
  keep_alive_timeout_s: 90

grpc_options:
  port: 9000
  grpc_servicer_functions: [samedraw.cluster.serve.add_servicers]

# Proxies and replicas inherit these. They apply when Serve starts, not when a config is deployed again.
controller_options:
  runtime_env:
    env_vars:
      # HAProxy passes bytes straight to the replicas. The default proxy sends each chunk through Ray.
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      # With one event loop, a reader that stalls holds the stream back, and fills no queue between threads.
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      # This value ends HAProxy's `defaults` section, so it can carry lines that Serve has no setting for.
      RAY_SERVE_HAPROXY_BALANCE_ALGORITHM: |
        leastconn
        # Once it has spliced a request's body, HAProxy 2.8 does not see the caller hang up, and the work runs on.
        no option splice-request
        # Callers share the engine by address, and a gateway sees only HAProxy's connections, one for each gRPC call.
        option forwardfor if-none
        # Serve makes these 500, which gRPC reads as UNKNOWN. They must read as UNAVAILABLE, for clients to try again.
        http-error status 502 default-errorfiles
        http-error status 503 default-errorfiles
        http-error status 504 default-errorfiles
        # HAProxy answers gRPC's pings itself, so it must find a node or a caller that vanished without a word.
        option tcpka
        clitcpka-idle 30s
        clitcpka-intvl 5s
        clitcpka-cnt 4
        srvtcpka-idle 20s
        srvtcpka-intvl 5s
        srvtcpka-cnt 4
      # The longest silence: a wait for a gateway when there is none, or for an HTTP answer that is not streamed.
      RAY_SERVE_HAPROXY_TIMEOUT_SERVER_S: "3600"
      # The default is 100 calls on a gRPC channel, which is less than a batch.
      RAY_SERVE_HAPROXY_H2_FE_MAX_CONCURRENT_STREAMS: "4096"
      # In HAProxy 2.8, a call that nobody reads blocks all that share its connection to the replica.
      RAY_SERVE_HAPROXY_H2_BE_MAX_CONCURRENT_STREAMS: "1"
      # Scaling reloads HAProxy, and by default cuts off the answers that are still open 120 s later.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      # A replica that stops is out of rotation in 2 s, so it need not linger for 30.
      RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER: 1s
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"
      # By default both wake ten times a second, on cores that a CPU worker needs.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "1000"
      # On a busy machine a proxy can need more than the default 5 s, and `serve run` would fail.
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"
      # A message is read whole before its key is checked. The default is 2 GiB.
      RAY_SERVE_GRPC_MAX_MESSAGE_SIZE: "268435456"
