//! What an offer says of its provider and its NIC.

use std::ffi::{CStr, c_char};
use std::net::IpAddr;
use std::ptr::NonNull;

use rma_fabric_sys::*;
use rma_net::Locality;

/// The providers whose ways we know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Tcp,
    Verbs,
    Efa,
    Cxi,
    Other,
}

impl Kind {
    pub(crate) fn of(provider: &str) -> Self {
        match provider.split(';').next() {
            Some("tcp") => Self::Tcp,
            Some("verbs") => Self::Verbs,
            Some("efa") => Self::Efa,
            Some("cxi") => Self::Cxi,
            _ => Self::Other,
        }
    }

    pub(crate) fn is_hardware(self) -> bool {
        matches!(self, Self::Verbs | Self::Efa | Self::Cxi)
    }
}

/// One way in which a provider can serve us.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub provider: String,
    pub fabric: String,
    pub domain: String,
    /// Absent if the provider has addresses of its own kind.
    pub ip: Option<IpAddr>,
    /// In bits a second, or zero if unknown.
    pub speed: u64,
    /// The kind of link, such as `InfiniBand`, or nothing if unknown.
    pub link: String,
    pub is_down: bool,
    pub locality: Locality,
}

impl Summary {
    /// # Safety
    ///
    /// `info` is an answer of `fi_getinfo`.
    pub(super) unsafe fn of(info: &fi_info) -> Self {
        // SAFETY: an answer has all its attributes, its strings are null or terminated, its address is null or as
        // long as it says, and its NIC and that's parts are null or whole. The union has one member.
        unsafe {
            let text = |text: *mut c_char| {
                NonNull::new(text)
                    .map(|_| CStr::from_ptr(text).to_string_lossy().into())
                    .unwrap_or_default()
            };
            let has_ip = [FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6].contains(&info.addr_format);
            let source = NonNull::new(info.src_addr.cast::<u8>()).filter(|_| has_ip);
            let nic = info.nic.as_ref();
            let link = nic.and_then(|nic| nic.link_attr.as_ref());
            let bus =
                nic.and_then(|nic| nic.bus_attr.as_ref()).filter(|bus| bus.bus_type == FI_BUS_PCI);
            let mut this = Self {
                provider: text((*info.fabric_attr).prov_name),
                fabric: text((*info.fabric_attr).name),
                domain: text((*info.domain_attr).name),
                ip: source.and_then(|at| {
                    ip_of(std::slice::from_raw_parts(at.as_ptr(), info.src_addrlen))
                }),
                speed: link.map_or(0, |link| link.speed as u64),
                link: link.map(|link| text(link.network_type)).unwrap_or_default(),
                is_down: link.is_some_and(|link| link.state == FI_LINK_DOWN),
                locality: Locality::default(),
            };
            this.locality = this.locate(bus.map(|bus| bus.attr.pci));
            this
        }
    }

    /// Older versions of verbs give no PCI address.
    fn locate(&self, pci: Option<fi_pci_attr>) -> Locality {
        match pci {
            Some(fi_pci_attr { domain_id, bus_id, device_id, function_id }) => {
                Locality::of(format!(
                    "/sys/bus/pci/devices/{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"
                ))
            }
            None => Locality::of(format!("/sys/class/infiniband/{}/device", self.device())),
        }
    }

    pub(crate) fn kind(&self) -> Kind {
        Kind::of(&self.provider)
    }

    /// Whether a NIC moves the bytes.
    pub fn is_hardware(&self) -> bool {
        self.kind().is_hardware()
    }

    /// The name of the NIC or interface. efa's domains are its devices with a suffix.
    pub fn device(&self) -> &str {
        self.domain.strip_suffix("-rdm").unwrap_or(&self.domain)
    }

    /// The provider of libfabric 1.18 and later that needs no rxm.
    pub(crate) fn is_native_tcp(&self) -> bool {
        self.provider == "tcp"
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        self.link == "InfiniBand"
    }

    /// Why the NIC is never used.
    pub fn flaw(&self) -> Option<&'static str> {
        let is_verbs = self.kind() == Kind::Verbs;
        if self.is_down {
            Some("its link is down")
        } else if self.fabric == "Ethernet-iWARP" {
            Some("it is iWARP, on which a write completes before its data has arrived")
        } else if matches!(self.ip, Some(IpAddr::V6(ip)) if ip.is_unicast_link_local()) {
            Some("its address is only link-local")
        } else if is_verbs && self.ip.is_none() && !self.is_infiniband() {
            Some("it is an Ethernet port with no IP address")
        } else {
            None
        }
    }
}

fn ip_of(socket_address: &[u8]) -> Option<IpAddr> {
    match u16::from_ne_bytes(*socket_address.first_chunk()?).into() {
        libc::AF_INET => Some((*socket_address.get(4..)?.first_chunk::<4>()?).into()),
        libc::AF_INET6 => Some((*socket_address.get(8..)?.first_chunk::<16>()?).into()),
        _ => None,
    }
}
