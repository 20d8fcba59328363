# The lab's throwaway certificate, tokens and kubeconfigs.
# shellcheck shell=bash disable=SC2154 # layout.sh sets the variables.

make_credentials() {
    local node
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
        -subj /CN=tierline-lab-ca -keyout "$state/ca.key" -out "$state/ca.crt" 2>"$state/openssl.log"
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
        -subj /CN=kubernetes -keyout "$state/api.key" -out "$state/api.crt" \
        -CA "$state/ca.crt" -CAkey "$state/ca.key" -addext basicConstraints=CA:FALSE \
        -addext "subjectAltName=IP:$control_address,IP:$api_service_address,DNS:kubernetes.default.svc" \
        2>>"$state/openssl.log"
    openssl ecparam -name prime256v1 -genkey -noout -out "$state/service-accounts.key"

    make_user admin admin system:masters
    for node; do make_user "$node" "system:node:$node" system:nodes; done
}

# make_user FILE_STEM USER GROUP
make_user() {
    local token
    token=$(openssl rand -hex 16)
    echo "$token,$2,$2,$3" >>"$state/tokens.csv"
    (umask 077 && cat >"$state/$1.kubeconfig") <<END
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
users: [{name: lab, user: {token: "$token"}}]
clusters:
  - name: lab
    cluster:
      server: https://$control_address:6443
      certificate-authority-data: $(base64 -w0 "$state/ca.crt")
END
}
