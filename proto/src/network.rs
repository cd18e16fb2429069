//! The networks that clients may come from.

use std::net::IpAddr;

use ipnet::IpNet;

/// The most in one list.
pub const MAX_NETWORKS: usize = 64;

/// A list of networks. An empty one has every address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Networks(Vec<IpNet>);

impl Networks {
    /// Each text is a CIDR block, or one address.
    pub fn parse(texts: &[String]) -> Result<Self, String> {
        if texts.len() > MAX_NETWORKS {
            return Err(format!("that is too many networks; give up to {MAX_NETWORKS}"));
        }
        let parse = |text: &String| {
            let one = || text.trim().parse::<IpAddr>().map(IpNet::from);
            text.trim().parse::<IpNet>().or_else(|_| one()).map(|it| it.trunc()).map_err(|_| {
                let shown: String = text.chars().take(64).collect();
                format!("{shown:?} is no network; write one like 10.0.0.0/24, or an address")
            })
        };
        texts.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }

    /// Whether the address is in one of them. An IPv4 address counts as such on an IPv6 socket too.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.is_empty() || self.0.iter().any(|network| network.contains(&address.to_canonical()))
    }

    /// Each in its usual form.
    pub fn to_texts(&self) -> Vec<String> {
        self.0.iter().map(ToString::to_string).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_its_blocks_and_addresses_and_an_empty_one_has_all() {
        let networks = Networks::parse(&[" 10.1.2.3/16".into(), "fd00::1".into()]).unwrap();
        assert_eq!(networks.to_texts(), ["10.1.0.0/16", "fd00::1/128"]);
        let has = |text: &str| networks.contains(text.parse().unwrap());
        assert_eq!(["10.1.9.9", "::ffff:10.1.0.1", "fd00::1"].map(has), [true; 3]);
        assert_eq!(["10.2.0.1", "fd00::2", "127.0.0.1"].map(has), [false; 3]);
        assert!(Networks::default().contains("8.8.8.8".parse().unwrap()));
        for bad in ["", "10.0.0.0/33", "10.0.0", "example.org"] {
            assert!(Networks::parse(&[bad.into()]).is_err(), "{bad}");
        }
    }
}
