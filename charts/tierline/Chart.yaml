apiVersion: v2
name: tierline
description: A shared file system for training jobs, made of the cluster's own DRAM and NVMe
type: application
version: 0.1.0
appVersion: 0.1.0
# Older kubelets cannot reach the plugin's registration socket.
kubeVersion: ">=1.29.0-0"
