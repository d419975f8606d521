# Values that depend on other values. From weakest to strongest: base, profile, compatibility version,
# platform, the user's own.
base:
  cniBinDir: /opt/cni/bin
  cniConfDir: /etc/cni/net.d
  cniNetnsDir: /var/run/netns
  cniConfFileName: ""
  chained: true
  provider: default
  ambient: {enabled: false, reconcileIptablesOnStartup: true}
  resourceQuotas: {enabled: false}

profile:
  ambient:
    ambient: {enabled: true}

compatibilityVersion:
  "1.25": &no-reconcile
    ambient: {reconcileIptablesOnStartup: false}
  "1.26": *no-reconcile
  "1.27": *no-reconcile
  "1.28": *no-reconcile

platform:
  gke:
    cniBinDir: /home/kubernetes/bin
    resourceQuotas: {enabled: true}
  k3d:
    cniBinDir: /bin
    cniConfDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
  k3s:
    cniBinDir: /var/lib/rancher/k3s/data/cni
    cniConfDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
  microk8s:
    cniBinDir: /var/snap/microk8s/current/opt/cni/bin
    cniConfDir: /var/snap/microk8s/current/args/cni-network
  minikube:
    cniNetnsDir: /var/run/docker/netns
  openshift:
    cniBinDir: /var/lib/cni/bin
    cniConfDir: /etc/cni/multus/net.d
    cniConfFileName: istio-cni.conf
    chained: false
    provider: multus
    seLinuxOptions: {type: spc_t}
