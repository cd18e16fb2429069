//! What a drive says about itself.

use std::sync::Arc;

use parking_lot::Mutex;
use sluicefs_proto::nvme::{HealthLog, IdentifyController};

use super::PciAddress;

const WARNINGS: [&str; 5] =
    ["few spares", "temperature", "degraded reliability", "read-only", "backup power failed"];

/// Which drive it is. The texts are printable ASCII.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// The serial number.
    pub serial: String,
    /// The model.
    pub model: String,
}

/// From a drive's health page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// The percentage of its rated life that is used. It can pass 100.
    pub wear_percent: u8,
    /// `None` if it has no sensor.
    pub temperature_celsius: Option<i32>,
    /// Unrecovered errors of data integrity, over its whole life.
    pub media_errors: u64,
    /// The page's warning bits, which [`warnings`](Self::warnings) names.
    pub critical_warning: u8,
}

/// The state of a drive that the userspace driver has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// Where it is.
    pub address: PciAddress,
    /// Which it is.
    pub identity: Identity,
    /// As read within the last ten seconds or so. `None` if the drive did not give it.
    pub health: Option<Health>,
    /// How often it has been reset since it was opened.
    pub resets: u32,
}

/// A view of a drive's [`Report`], which never waits for the drive and does not keep it open.
#[derive(Clone, Debug)]
pub struct Monitor(Arc<Mutex<Report>>);

impl Monitor {
    pub(super) fn new(address: PciAddress, identity: Identity) -> Self {
        Self(Arc::new(Mutex::new(Report { address, identity, health: None, resets: 0 })))
    }

    /// The latest report.
    pub fn report(&self) -> Report {
        self.0.lock().clone()
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Report) -> T) -> T {
        change(&mut self.0.lock())
    }
}

impl Identity {
    pub(super) fn new(serial: &[u8], model: &[u8]) -> Self {
        let text = |field: &[u8]| {
            let shown = |&byte: &u8| if byte.is_ascii_graphic() { char::from(byte) } else { ' ' };
            field.iter().map(shown).collect::<String>().trim().to_owned()
        };
        Self { serial: text(serial), model: text(model) }
    }
}

impl From<&IdentifyController> for Identity {
    fn from(controller: &IdentifyController) -> Self {
        Self::new(&controller.sn, &controller.mn)
    }
}

impl Health {
    /// What the drive warns of.
    pub fn warnings(&self) -> Vec<&'static str> {
        let raised = (0..8).filter(|bit| self.critical_warning >> bit & 1 != 0);
        raised.map(|bit| WARNINGS.get(bit).copied().unwrap_or("other")).collect()
    }
}

impl From<&HealthLog> for Health {
    fn from(log: &HealthLog) -> Self {
        let kelvins = i32::from(log.temperature.get());
        Self {
            wear_percent: log.percentage_used,
            temperature_celsius: (kelvins != 0).then_some(kelvins - 273),
            media_errors: log.media_errors.get().try_into().unwrap_or(u64::MAX),
            critical_warning: log.critical_warning,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worn_drive_is_reported_in_plain_units_and_its_texts_are_made_safe() {
        let mut page = [0u8; 512];
        page[..6].copy_from_slice(&[0b101, 0x4b, 0x01, 3, 10, 104]);
        page[160] = 7;
        let health = Health::from(&zerocopy::transmute!(page));
        assert_eq!((health.wear_percent, health.media_errors), (104, 7));
        assert_eq!(health.temperature_celsius, Some(58));
        assert_eq!(health.warnings(), ["few spares", "degraded reliability"]);
        assert_eq!(Identity::new(b" S1\x1b[2J\xff\0\0", b"").serial, "S1 [2J");
    }
}
