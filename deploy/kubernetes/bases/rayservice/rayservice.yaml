# Needs KubeRay 1.6 or later: earlier versions leave serve-grpc out of the Service.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: samedraw
spec:
  rayClusterDeletionDelaySeconds: 180  # after an upgrade, for the old cluster's open answers
  # deploy/serve.yaml explains these settings.
  serveConfigV2: |
    applications:
      - name: samedraw
        import_path: samedraw.cluster.serve:build_app
        args:
          config: /etc/samedraw/config.yaml
          placement-timeout: 1800  # for the first worker pod, which may need a new node and the image
        deployments:
          - name: Gateway
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 32
    http_options:
      host: 0.0.0.0
      port: 8000
      keep_alive_timeout_s: 90
    grpc_options:
      port: 9000
      grpc_servicer_functions: [samedraw.cluster.serve.add_servicers]
    controller_options:
      runtime_env:
        env_vars:
          RAY_SERVE_ENABLE_HA_PROXY: "1"
          RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
          RAY_SERVE_HAPROXY_BALANCE_ALGORITHM: |
            leastconn
            no option splice-request
            option forwardfor if-none
            http-error status 502 default-errorfiles
            http-error status 503 default-errorfiles
            http-error status 504 default-errorfiles
            option tcpka
            clitcpka-idle 30s
            clitcpka-intvl 5s
            clitcpka-cnt 4
            srvtcpka-idle 20s
            srvtcpka-intvl 5s
            srvtcpka-cnt 4
          RAY_SERVE_HAPROXY_TIMEOUT_SERVER_S: "3600"
          RAY_SERVE_HAPROXY_H2_FE_MAX_CONCURRENT_STREAMS: "4096"
          RAY_SERVE_HAPROXY_H2_BE_MAX_CONCURRENT_STREAMS: "1"
          RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
          RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER: 1s
          RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"
          RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
          RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "1000"
          RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"
          RAY_SERVE_GRPC_MAX_MESSAGE_SIZE: "268435456"
          RAY_SERVE_HAPROXY_MAXCONN: "16384"  # KubeRay allows 65,536 open files
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # KubeRay makes one for each cluster; this Ray does not start without
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2  # Ray picks it anyway; named, KubeRay replaces a failed pod, as v2 needs, and does not restart it
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # no replica runs here
        object-store-memory: "268435456"  # nothing large passes through it
      template:
        metadata:
          labels:
            app.kubernetes.io/part-of: samedraw
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            # Any pod answers for all the replicas, so only this one is scraped.
            prometheus.io/scrape: "true"
            prometheus.io/port: "8000"
        spec:
          terminationGracePeriodSeconds: 150
          enableServiceLinks: false
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: samedraw
              env: &env
                - name: SAMEDRAW_API_KEY
                  valueFrom:
                    secretKeyRef: {name: samedraw, key: api-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: samedraw, key: hf-token, optional: true}
                # How long `ray start` waits after SIGTERM. Serve begins its drain shutdown-timeout before the end.
                - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                  value: "130"
                - name: RAY_worker_niceness  # by default, Ray's own daemons come before the engines
                  value: "0"
              ports:
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 9000}
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {memory: 6Gi}
              startupProbe: &started
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe: &alive
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              readinessProbe:  # KubeRay deploys the application only to a head that is ready
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
              securityContext: &container-security
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts: &mounts
                - {name: settings, mountPath: /etc/samedraw, readOnly: true}
                - {name: cache, mountPath: /cache}
                - {name: shm, mountPath: /dev/shm}
                - {name: tmp, mountPath: /tmp}
                - {name: home, mountPath: /home/samedraw}
          volumes: &volumes
            - name: settings
              configMap: {name: samedraw-settings}
            - name: cache
              emptyDir: {}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 4Gi}
            - name: tmp
              emptyDir: {}
            - name: home
              emptyDir: {}
    workerGroupSpecs:
      - groupName: replicas  # one Serve replica in each pod
        minReplicas: 1
        maxReplicas: 4
        rayStartParams:
          object-store-memory: "268435456"
        template:
          metadata:
            labels:
              app.kubernetes.io/part-of: samedraw
          spec:
            terminationGracePeriodSeconds: 150
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext: *pod-security
            containers:
              - name: ray-worker
                image: samedraw
                env: *env
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: serve-grpc, containerPort: 9000}
                startupProbe: *started
                livenessProbe: *alive
                readinessProbe:  # Serve's proxy, which fails this while the node drains
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 2
                  timeoutSeconds: 5
                  failureThreshold: 2
                securityContext: *container-security
                volumeMounts: *mounts
            volumes: *volumes
