#include "shardwright/server/model/table_metrics.h"

namespace shardwright::server {

void report_tables(const ServingStats& stats, const std::string& version, Scrape& scrape) {
  if (!stats.disk_reader.empty()) {
    scrape.add({"disk_reader", "How rows that spill to disk are read. It is always 1."}, 1,
               {{"version", version},
                {"reader", stats.disk_reader},
                {"direct_io", stats.direct_io ? "true" : "false"}});
  }
  for (const TableStats& table : stats.tables) {
    const prometheus::Labels labels = {{"version", version}, {"table", table.name}};
    scrape.add({"id_misses_total", "Raw ids that a table's id map did not have."}, table.missed_ids,
               labels);
    if (table.spilled_bytes > 0) {
      scrape.add({"cache_hits_total", "Rows that spill, and were in memory."}, table.cache_hits,
                 labels);
      scrape.add({"cache_misses_total", "Rows that spill, and had to be read."}, table.cache_misses,
                 labels);
    }
    if (table.mapped_bytes > 0) {
      scrape.add({"unchecked_bytes", "Mapped rows that the background check has yet to read."},
                 table.unchecked_bytes, labels);
    }
    if (table.spilled_bytes > 0 || table.mapped_bytes > 0) {
      scrape.add({"updated_bytes", "Updated rows that are kept in place of the checkpoint's."},
                 table.updated_bytes, labels);
    }
  }
}

}  // namespace shardwright::server
