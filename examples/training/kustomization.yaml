# kubectl apply -k examples/training      (after examples/claim.yaml)
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
configMapGenerator:
  - name: training-script
    files: [train.py]
    options: {disableNameSuffixHash: true}
