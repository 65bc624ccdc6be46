# MedMNIST v2: each file's published checksum, and the names of its labels in order.
bloodmnist:
  md5: 7053d0359d879ad8a5505303e11de1dc
  labels:
    - basophil
    - eosinophil
    - erythroblast
    - immature granulocytes(myelocytes, metamyelocytes and promyelocytes)
    - lymphocyte
    - monocyte
    - neutrophil
    - platelet
breastmnist:
  md5: 750601b1f35ba3300ea97c75c52ff8f6
  labels:
    - malignant
    - normal, benign
chestmnist:
  md5: 02c8a6516a18b556561a56cbdd36c4a8
  labels:
    - atelectasis
    - cardiomegaly
    - effusion
    - infiltration
    - mass
    - nodule
    - pneumonia
    - pneumothorax
    - consolidation
    - edema
    - emphysema
    - fibrosis
    - pleural
    - hernia
dermamnist:
  md5: 0744692d530f8e62ec473284d019b0c7
  labels:
    - actinic keratoses and intraepithelial carcinoma
    - basal cell carcinoma
    - benign keratosis-like lesions
    - dermatofibroma
    - melanoma
    - melanocytic nevi
    - vascular lesions
octmnist:
  md5: c68d92d5b585d8d81f7112f81e2d0842
  labels:
    - choroidal neovascularization
    - diabetic macular edema
    - drusen
    - normal
organamnist:
  md5: 68e3f8846a6bd62f0c9bf841c0d9eacc
  labels:
    - bladder
    - femur-left
    - femur-right
    - heart
    - kidney-left
    - kidney-right
    - liver
    - lung-left
    - lung-right
    - pancreas
    - spleen
organcmnist:
  md5: b9ceb9546e10131b32923c5bbeaea2b1
  labels:
    - bladder
    - femur-left
    - femur-right
    - heart
    - kidney-left
    - kidney-right
    - liver
    - lung-left
    - lung-right
    - pancreas
    - spleen
organsmnist:
  md5: 9ab87b696fb54e2a387ebe992d6ed5f1
  labels:
    - bladder
    - femur-left
    - femur-right
    - heart
    - kidney-left
    - kidney-right
    - liver
    - lung-left
    - lung-right
    - pancreas
    - spleen
pathmnist:
  md5: a8b06965200029087d5bd730944a56c1
  labels:
    - adipose
    - background
    - debris
    - lymphocytes
    - mucus
    - smooth muscle
    - normal colon mucosa
    - cancer-associated stroma
    - colorectal adenocarcinoma epithelium
pneumoniamnist:
  md5: 28209eda62fecd6e6a2d98b1501bb15f
  labels:
    - normal
    - pneumonia
retinamnist:
  md5: bd4c0672f1bba3e3a89f0e4e876791e4
  labels:
    - '0'
    - '1'
    - '2'
    - '3'
    - '4'
tissuemnist:
  md5: ebe78ee8b05294063de985d821c1c34b
  labels:
    - Collecting Duct, Connecting Tubule
    - Distal Convoluted Tubule
    - Glomerular endothelial cells
    - Interstitial endothelial cells
    - Leukocytes
    - Podocytes
    - Proximal Tubule Segments
    - Thick Ascending Limb
