//! What the kubelet asks of a socket that it finds in its plugins_registry.

use tonic::{Request, Response, Status};

use crate::DRIVER_NAME;
use crate::pluginregistration::*;

pub struct Registration {
    /// The CSI socket's path on the host.
    pub endpoint: String,
}

#[tonic::async_trait]
impl registration_server::Registration for Registration {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "CSIPlugin".into(),
            name: DRIVER_NAME.into(),
            endpoint: self.endpoint.clone(),
            supported_versions: vec!["1.0.0".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        match request.into_inner() {
            RegistrationStatus { plugin_registered: true, .. } => {
                tracing::info!("registered with the kubelet");
            }
            RegistrationStatus { error, .. } => {
                tracing::error!(error, "the kubelet refused the plugin, and will try again");
            }
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
