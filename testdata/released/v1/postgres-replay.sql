-- This follows postgres.sql. A replay of app/out has sent b1, and was interrupted before b2.
UPDATE relay.routes SET notes = notes || jsonb_build_object('kept:replay-45d5e569',
  '{"created":"2026-03-01T10:35:20.5Z","by":"operator@host","expires":"2126-03-01T10:35:20Z","command":"relay replay app/out --from earliest --to latest --aggregate \"b\" --event-type \"b1\" --event-type \"b2\" --into out","approximate":true}')
WHERE route = 'app/out';

INSERT INTO relay.routes (route, position, settled, generation, scope, epoch)
SELECT 'app/out@replay-45d5e569',
  format('{"kind":"postgres-rows","version":1,"origin":"%s","parts":[{"first":6,"last":9,"new":"123:123:"}],"whole":{"first":1,"last":9}}', position->>'origin')::jsonb,
  '\x01', 1, 'REPLAYSCOPE', 2
FROM relay.routes WHERE route = 'app/out';

INSERT INTO relay.holds VALUES ('app/out@replay-45d5e569', 'public.outbox');
