"""Sound events: the `Events` table, and the readers and writers of label and prediction files."""

from seld_data.events.table import FORMS, NO_EVENTS, Events, fold_azimuth_to_front, format_dcase_csv, write_events

__all__ = ["FORMS", "NO_EVENTS", "Events", "fold_azimuth_to_front", "format_dcase_csv", "write_events"]
