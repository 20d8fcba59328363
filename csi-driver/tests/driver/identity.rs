//! How the kubelet finds the plugin, and what it learns of it.

use rustix::process::Signal;
use tierline_csi::csi::{identity_client::IdentityClient, node_service_capability::Type, *};
use tierline_csi::pluginregistration::{registration_client::RegistrationClient, *};
use tierline_csi::{csi_socket, registration_socket};

use crate::kubelet::{call, endpoint};
use crate::processes::eventually;
use crate::rig::{AGENT, NODE_NAME, PLUGIN, Rig};

#[test]
fn the_kubelet_registers_the_plugin_with_the_socket_path_as_its_authority() {
    let rig = Rig::start();
    let socket = registration_socket(&rig.kubelet.dir);
    let authority = socket.to_str().unwrap().replace('/', "%2F");
    let registry = endpoint(&socket).origin(format!("http://{authority}").parse().unwrap());
    let info = call(registry, async |channel| {
        let mut client = RegistrationClient::new(channel);
        let status = RegistrationStatus { plugin_registered: true, error: String::new() };
        client.notify_registration_status(status).await?;
        client.get_info(InfoRequest {}).await
    })
    .unwrap();
    assert_eq!((&*info.r#type, &*info.name), ("CSIPlugin", "csi.tierline.dev"));
    assert_eq!(info.supported_versions, ["1.0.0"]);

    let csi = endpoint(info.endpoint.as_ref());
    let plugin = call(csi, async |channel| {
        let mut client = IdentityClient::new(channel);
        assert_eq!(client.probe(ProbeRequest {}).await?.get_ref().ready, Some(true));
        let offered = client.get_plugin_capabilities(GetPluginCapabilitiesRequest {}).await?;
        assert_eq!(offered.get_ref().capabilities.len(), 2);
        client.get_plugin_info(GetPluginInfoRequest {}).await
    });
    assert_eq!(plugin.unwrap().name, info.name);

    let node = rig.kubelet.node(async |node| node.node_get_info(NodeGetInfoRequest {}).await);
    assert_eq!(node.unwrap().node_id, NODE_NAME);
    let request = NodeGetCapabilitiesRequest {};
    let offered = rig.kubelet.node(async |node| node.node_get_capabilities(request).await);
    let offered = offered.unwrap().capabilities.into_iter().filter_map(|each| each.r#type);
    assert_eq!(offered.map(|Type::Rpc(rpc)| rpc.r#type).collect::<Vec<_>>(), [1, 2, 4, 5, 6]);
}

#[test]
fn the_plugin_is_ready_unless_it_is_down_or_may_lack_the_agents_mounts() {
    let rig = Rig::start();
    assert!(rig.processes.end(PLUGIN, Signal::TERM).success());
    assert!(!registration_socket(&rig.kubelet.dir).exists() && !rig.plugin_is_ready());

    rig.processes.freeze(AGENT);
    rig.launch_plugin();
    eventually(|| csi_socket(&rig.kubelet.dir).exists());
    assert!(!rig.plugin_is_ready());
    rig.kill(AGENT);
    eventually(|| rig.plugin_is_ready());
}
