//! The samples have every key of a released version, and later versions must read them.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::*;

fn read_whole<T: DeserializeOwned + Serialize>(text: &str) -> T {
    let config: T = toml::from_str(text).unwrap();
    let table = |text: &str| text.parse::<toml::Table>().unwrap();
    assert_eq!(table(&toml::to_string(&config).unwrap()), table(text));
    config
}

#[test]
fn the_first_configs_are_read_whole() {
    read_whole::<NodeConfig>(include_str!("samples/node-1.toml")).check().unwrap();
    read_whole::<ClientConfig>(include_str!("samples/client-1.toml"));
}
