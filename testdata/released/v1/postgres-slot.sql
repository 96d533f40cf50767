-- The row of relay.slots for the route app/sink, whose slot and publication exist. Only this cluster's numbers are looked up.
DELETE FROM relay.slots;
INSERT INTO relay.slots (route, slot, lsn, snapshot, publication, plan)
SELECT 'app/sink', slot_name, confirmed_flush_lsn, pg_current_snapshot()::text, p.oid, format(
  '{"kind":"postgres-wal","version":1,"capture":"changes","database":"%s/%s","slot":"%s","publication":%s,"tables":[{"name":"flights","oid":%s,"member":%s,"key":["id"]}]}',
  system_identifier, datoid, slot_name, p.oid, prrelid, r.oid)::jsonb
FROM pg_control_system(), pg_replication_slots JOIN pg_publication p ON pubname = slot_name JOIN pg_publication_rel r ON prpubid = p.oid
WHERE database = current_database();
