PRAGMA application_id = 1953067602;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE tasks (id INTEGER PRIMARY KEY, program TEXT NOT NULL, target TEXT NOT NULL, hardware TEXT NOT NULL, sizes TEXT NOT NULL, UNIQUE (program, target, hardware, sizes));
INSERT INTO "tasks" VALUES(1,'def einsum(A: f32[20, 30], Out: f32[30, 20]):
    for j, i in tir.grid(30, 20):
        Out[j, i] = A[i, j]','c','Intel(R) Xeon(R) Processor @ 2.00GHz (6/85), 512-bit vectors, 1 thread','{}');
INSERT INTO "tasks" VALUES(2,'def row_sums(A: f32[N, 5], S: f32[N]):
    for i in range(N):
        S[i] = tir.sum(A[i, k] for k in range(5))','c','Intel(R) Xeon(R) Processor @ 2.00GHz (6/85), 512-bit vectors, 1 thread','{"N": 20}');
CREATE TABLE trials (id INTEGER PRIMARY KEY, task INTEGER NOT NULL REFERENCES tasks, status TEXT NOT NULL, decisions TEXT NOT NULL, seconds REAL, message TEXT NOT NULL, trace TEXT NOT NULL, digest TEXT NOT NULL, elapsed REAL NOT NULL);
INSERT INTO "trials" VALUES(1,1,'ok','{}',1.24696983033427702012e-06,'','{"format": "tir-trace", "version": 1, "steps": [
{"step": "sample_categorical", "args": [[[null, 7], [1, 1]]], "keywords": {"name": "factors", "decision": [null, 7]}, "loops": []},
{"step": "get_loops", "args": ["Out"], "keywords": {}, "loops": [{"loop": 0, "name": "j"}, {"loop": 1, "name": "i"}]},
{"step": "split", "args": [{"loop": 0, "name": "j"}, [null, 7]], "keywords": {}, "loops": [{"loop": 2, "name": "jo"}, {"loop": 3, "name": "ji"}]}
]}
','99d96ca20e7e72ffc40612896a5f688c',6.95781366000005618843e-01);
INSERT INTO "trials" VALUES(2,1,'refused','{"factors": [1, 1]}',NULL,'split(j, [1, 1]) is refused: the factors multiply to 1, which may be less than the extent 30; make one of them None','','',7.20814883000002737389e-01);
INSERT INTO "trials" VALUES(3,2,'ok','{}',1.0691552407677709038e-06,'','{"format": "tir-trace", "version": 1, "steps": [
{"step": "sample_categorical", "args": [[[null, 7], [1, 1]]], "keywords": {"name": "factors", "decision": [null, 7]}, "loops": []},
{"step": "get_loops", "args": ["S"], "keywords": {}, "loops": [{"loop": 0, "name": "i"}, {"loop": 1, "name": "k"}]},
{"step": "split", "args": [{"loop": 0, "name": "i"}, [null, 7]], "keywords": {}, "loops": [{"loop": 2, "name": "io"}, {"loop": 3, "name": "ii"}]}
]}
','153add0c24e1f36382b43be26a975552',4.06355521000023145461e-01);
INSERT INTO "trials" VALUES(4,2,'refused','{"factors": [1, 1]}',NULL,'split(i, [1, 1]) is refused: the factors multiply to 1, which may be less than the extent N; make one of them None','','',4.2023477499992623052e-01);
CREATE TABLE winners (id INTEGER PRIMARY KEY, task INTEGER NOT NULL REFERENCES tasks, trace TEXT NOT NULL);
INSERT INTO "winners" VALUES(1,1,'{"format": "tir-trace", "version": 1, "steps": [
{"step": "sample_categorical", "args": [[[null, 7], [1, 1]]], "keywords": {"name": "factors", "decision": [null, 7]}, "loops": []},
{"step": "get_loops", "args": ["Out"], "keywords": {}, "loops": [{"loop": 0, "name": "j"}, {"loop": 1, "name": "i"}]},
{"step": "split", "args": [{"loop": 0, "name": "j"}, [null, 7]], "keywords": {}, "loops": [{"loop": 2, "name": "jo"}, {"loop": 3, "name": "ji"}]}
]}
');
INSERT INTO "winners" VALUES(2,2,'{"format": "tir-trace", "version": 1, "steps": [
{"step": "sample_categorical", "args": [[[null, 7], [1, 1]]], "keywords": {"name": "factors", "decision": [null, 7]}, "loops": []},
{"step": "get_loops", "args": ["S"], "keywords": {}, "loops": [{"loop": 0, "name": "i"}, {"loop": 1, "name": "k"}]},
{"step": "split", "args": [{"loop": 0, "name": "i"}, [null, 7]], "keywords": {}, "loops": [{"loop": 2, "name": "io"}, {"loop": 3, "name": "ii"}]}
]}
');
COMMIT;
