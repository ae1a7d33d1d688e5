PRAGMA application_id = 1953067602;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE tasks (id INTEGER PRIMARY KEY, program TEXT NOT NULL, target TEXT NOT NULL, hardware TEXT NOT NULL, sizes TEXT NOT NULL, UNIQUE (program, target, hardware, sizes));
INSERT INTO "tasks" VALUES(1,'def double(A: f32[4], B: f32[4]):
    for i in range(4):
        B[i] = A[i] * 2','c','AMD EPYC (25/1), 256-bit vectors, 2 threads','{}');
CREATE TABLE trials (id INTEGER PRIMARY KEY, task INTEGER NOT NULL REFERENCES tasks, status TEXT NOT NULL, decisions TEXT NOT NULL, seconds REAL, message TEXT NOT NULL, trace TEXT NOT NULL, digest TEXT NOT NULL, elapsed REAL NOT NULL);
INSERT INTO "trials" VALUES(1,1,'ok','{}',1.34387778708268561581e-06,'','{"format": "tir-trace", "version": 1, "steps": [
{"step": "sample_categorical", "args": [[[null, 2], [null, 3], [1, 1]]], "keywords": {"name": "factors", "decision": [null, 2]}, "loops": []},
{"step": "get_loops", "args": ["B"], "keywords": {}, "loops": [{"loop": 0, "name": "i"}]},
{"step": "split", "args": [{"loop": 0, "name": "i"}, [null, 2]], "keywords": {}, "loops": [{"loop": 1, "name": "io"}, {"loop": 2, "name": "ii"}]}
]}
','97f700c1c15c3e9e0e9afc4f6a9acad5',3.30496513997786678373e-01);
INSERT INTO "trials" VALUES(2,1,'refused','{"factors": [1, 1]}',NULL,'split(i, [1, 1]) is refused: the factors multiply to 1, which may be less than the extent 4; make one of them None','','',3.64844425999763188883e-01);
INSERT INTO "trials" VALUES(3,1,'ok','{"factors": [null, 3]}',7.30335433163817353708e-07,'','{"format": "tir-trace", "version": 1, "steps": [
{"step": "sample_categorical", "args": [[[null, 2], [null, 3], [1, 1]]], "keywords": {"name": "factors", "decision": [null, 3]}, "loops": []},
{"step": "get_loops", "args": ["B"], "keywords": {}, "loops": [{"loop": 0, "name": "i"}]},
{"step": "split", "args": [{"loop": 0, "name": "i"}, [null, 3]], "keywords": {}, "loops": [{"loop": 1, "name": "io"}, {"loop": 2, "name": "ii"}]}
]}
','1ae270d05c392107a211e19ecc0c06af',5.91277753999747801572e-01);
CREATE TABLE winners (id INTEGER PRIMARY KEY, task INTEGER NOT NULL REFERENCES tasks, trace TEXT NOT NULL);
INSERT INTO "winners" VALUES(1,1,'{"format": "tir-trace", "version": 1, "steps": [
{"step": "sample_categorical", "args": [[[null, 2], [null, 3], [1, 1]]], "keywords": {"name": "factors", "decision": [null, 2]}, "loops": []},
{"step": "get_loops", "args": ["B"], "keywords": {}, "loops": [{"loop": 0, "name": "i"}]},
{"step": "split", "args": [{"loop": 0, "name": "i"}, [null, 2]], "keywords": {}, "loops": [{"loop": 1, "name": "io"}, {"loop": 2, "name": "ii"}]}
]}
');
COMMIT;
