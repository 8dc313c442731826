//! Settings, and a rank's wire-up through its launcher.
