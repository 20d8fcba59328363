# kubectl apply -f examples/training/resume.yaml      (once the Job `train` is complete)
# One pod, on any node, goes on from the checkpoint.
apiVersion: batch/v1
kind: Job
metadata:
  name: resume
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: train
          image: docker.io/pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
          command: [python, -u, /script/train.py, /data, --epochs=4]
          env:
            - {name: USER, value: trainer} # PyTorch wants a name for the user.
            - {name: OMP_NUM_THREADS, value: "1"}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: script, mountPath: /script}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: training-data}
        - name: script
          configMap: {name: training-script}
