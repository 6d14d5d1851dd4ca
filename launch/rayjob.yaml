# A training on Kubernetes, for KubeRay 1.6 or newer: `kubectl apply -f rayjob.yaml`. See docs/jobs.md.
#
# Put your keys in run.yaml, and never in the entrypoint. KubeRay passes an entrypoint through two shells, and
# Kubernetes expands $(NAME) in it. The file meets neither, so any value is safe there.
apiVersion: v1
kind: ConfigMap
metadata:
  name: raymoe-run
data:
  run.yaml: |
    defaults: [raymoe, _self_, override model: medium]
    run:
      dir: /shared/runs/medium
    data:
      path: /shared/text
    cluster:
      address: auto
      device: cuda
      workers: 16
      wait_s: 1800
    parallel:
      expert: 8
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raymoe
spec:
  entrypoint: exec raymoe train --config-name /etc/raymoe/run.yaml
  runtimeEnvYAML: | # how long the run has to save when this RayJob is deleted. Ray's own limit is 3 s
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "300"
  backoffLimit: 3 # a lost head: a new cluster goes on from the newest checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head runs the driver, and no worker
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          imagePullSecrets: &registry # only for an image in a private registry
            - name: raymoe-registry
          terminationGracePeriodSeconds: 330
          containers:
            - name: head
              image: &image raymoe:cuda # docker/cuda.Dockerfile, under the name that you pushed it as
              env: &drain # how long a pod that is deleted or evicted waits for the run to save
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "300"}
              envFrom: &keys # WANDB_API_KEY, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, HF_TOKEN
                - secretRef:
                    name: raymoe-keys
                    optional: true
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: run, mountPath: /etc/raymoe, readOnly: true}
          volumes:
            - &shared
              name: shared
              persistentVolumeClaim:
                claimName: raymoe-shared # ReadWriteMany
            - name: run
              configMap:
                name: raymoe-run
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            imagePullSecrets: *registry
            terminationGracePeriodSeconds: 330
            containers:
              - name: worker
                image: *image
                env: *drain
                envFrom: *keys
                resources: # for InfiniBand or RoCE, add your site's RDMA resource, such as rdma/ib
                  requests: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "8"}
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: shared, mountPath: /shared}
            volumes:
              - *shared
  submitterPodTemplate: # KubeRay's own takes only the image from the head
    spec:
      restartPolicy: Never
      securityContext: *user
      imagePullSecrets: *registry
      containers:
        - name: submitter
          image: *image
          envFrom: *keys
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
